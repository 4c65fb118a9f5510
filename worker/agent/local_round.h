#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "common/protocol/loss_scale.h"
#include "worker/agent/worker_io.h"

namespace gradsum {

// Takes a worker through its rounds of local steps. To the devices, each step is an attempt of a
// job in which this worker is the only one, and the LocalOptimizer is the shards.
class LocalRound {
 public:
  // `job` and `schema` must outlive it.
  LocalRound(WorkerIo& io, const v1::Job& job, const v1::Schema& schema,
             std::unique_ptr<LocalOptimizer> optimizer)
      : io_(io), job_(job), schema_(schema), optimizer_(std::move(optimizer)) {}

  LocalOptimizer& optimizer() { return *optimizer_; }
  // Has the devices load the optimizer's weights for `work`.
  void Publish(v1::DeviceWork& work);

  void Begin(const v1::Assignment& assignment);
  // What the devices are to compute next. Nothing once the round is complete.
  std::optional<v1::DeviceWork> NextWork(const v1::Assignment& assignment);
  // Takes their total, and steps the optimizer if it is finite.
  absl::Status OnReport(v1::Report step);
  v1::Report TakeReport();

 private:
  void AddStep(v1::Report step);

  WorkerIo& io_;
  const v1::Job& job_;
  const v1::Schema& schema_;
  const std::unique_ptr<LocalOptimizer> optimizer_;
  // Local steps and versions are numbered together, and only the devices know them.
  uint64_t last_version_ = 0;
  LossScale loss_scale_;

  // The round so far, and the work of its latest step.
  v1::Report report_;
  v1::DeviceWork work_;
};

}  // namespace gradsum
