#pragma once

#include <cstdint>
#include <optional>

#include "common/protocol/loss_scale.h"
#include "worker/agent/worker_io.h"

namespace gradsum {

// Takes a worker's devices through their rounds of local steps. To them, each step is an attempt of
// a job in which this worker is the only one.
class LocalRound {
 public:
  // `job` and `schema` must outlive it.
  LocalRound(WorkerIo& io, const v1::Job& job, const v1::Schema& schema)
      : io_(io), job_(job), schema_(schema) {}

  // The order that opens the round. It calls for no answer.
  v1::DeviceOrder Begin(const v1::Assignment& assignment);
  // The work and then the update of each step, and at last the end of the round.
  v1::DeviceOrder NextOrder(const v1::Assignment& assignment);
  // Takes the devices' total for the work or the update.
  absl::Status OnReport(v1::Report report);
  v1::Report TakeReport();

  bool has_ended() const { return has_ended_; }

 private:
  void AddStep(v1::Report step);

  WorkerIo& io_;
  const v1::Job& job_;
  const v1::Schema& schema_;
  // Only the devices know the numbers of local steps' attempts.
  uint64_t last_attempt_ = 0;
  uint64_t last_round_ = 0;
  LossScale loss_scale_;

  // The round so far, the work of its latest step, and that step's report until it has its update.
  v1::Report report_;
  v1::DeviceWork work_;
  std::optional<v1::Report> step_;
  int64_t update_began_ = 0;
  bool has_ended_ = false;
};

}  // namespace gradsum
