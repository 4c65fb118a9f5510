#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include <absl/time/time.h>

#include "common/protocol/loss_scale.h"
#include "server/coordinator/batch_ledger.h"
#include "server/coordinator/model_state_store.h"
#include "server/coordinator/outbox.h"
#include "server/coordinator/plan.h"
#include "server/coordinator/run_identity.h"
#include "server/coordinator/skipped_steps.h"

namespace gradsum {

struct CoordinatorOptions {
  int shards = 1;
  int min_workers = 1;
  // In floats.
  int64_t max_chunk_size = 1 << 16;
  uint64_t incarnation = 0;
  // How long a restarted job waits for min_workers. A stall is reported after twice as long.
  absl::Duration patience = absl::Seconds(15);
  // False if no workers will come but those that were started with the job.
  bool others_may_join = true;
  // An earlier incarnation has trained.
  bool restarted = false;
  // Members are to send their spans.
  bool trace = false;
  RunIdentity identity;
};

// Where a run stands. All parts of the coordinator work on this.
struct RunState {
  enum class Phase : uint8_t { kGathering, kTraining, kSaving, kEnded };

  RunState(v1::Job its_job, CoordinatorOptions its_options, std::optional<StoredCheckpoint> stored);

  // Gives up the attempts under way, saves what has been committed, and then ends.
  void RequestStop(Termination termination);
  void StopOnError(absl::Status status);

  v1::Job JobWithUnfrozen() const;

  const v1::Job job;
  const CoordinatorOptions options;
  const std::optional<StoredCheckpoint> resume;
  Outbox out;

  Phase phase = Phase::kGathering;
  std::optional<Termination> stopping;
  // The time since the coordinator was made, and when the run last made progress.
  absl::Duration now;
  absl::Duration moved_at;

  // Admission sets these together.
  std::optional<v1::Description> model;
  v1::Partition partition;
  int shards_in_use = 0;
  Plan plan;
  int64_t evaluation_size = 0;

  // What has been committed. The version is 0 until the shards have weights.
  uint64_t version = 0;
  ModelStateStore model_state;
  std::set<std::string> unfrozen;
  int64_t steps = 0;
  BatchLedger batches;
  bool evaluation_due = false;
  SkippedSteps skipped;
  LossScale loss_scale;
  // The checkpoint is of the finished run, so only the final model is left to write.
  bool resumes_at_end = false;
};

}  // namespace gradsum
