#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>

#include <absl/time/clock.h>
#include <absl/time/time.h>

#include "common/protocol/loss_scale.h"
#include "common/protocol/plan.h"
#include "server/coordinator/model_state_store.h"
#include "server/coordinator/skipped_steps.h"
#include "server/coordinator/stream_bookmarks.h"

namespace gradsum {

// What decides whose code, data and starting weights are the run's.
struct RunIdentity {
  // The keys of --allow-change.
  std::set<std::string> allowed_changes;
  // What an earlier incarnation in this process has trained with.
  std::optional<v1::Description> earlier;
  // The SourceChecksum of a file in the job's folder, if the server has had it since it started.
  std::function<std::optional<std::string>(const std::string& path)> own_source;
  std::string own_host;
};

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
  // `update: auto` means the devices.
  bool prefers_devices = false;
  // What the run folder has from earlier incarnations.
  Lineage lineage;
  int64_t logged_steps = 0;
  // Only for the records that workers are sent.
  std::function<absl::Time()> wall_clock = absl::Now;
};

// Which of the plan's batches have been committed. Only async mode commits them out of order.
class BatchLedger {
 public:
  BatchLedger() = default;
  explicit BatchLedger(const v1::Position& position)
      : owed_(position.owed_batches().begin(), position.owed_batches().end()),
        fresh_(position.steps() + position.owed_batches_size()) {}

  void AddTo(v1::Position& position) const {
    position.mutable_owed_batches()->Assign(owed_.begin(), owed_.end());
  }

  void NoteDone(int64_t batch) {
    for (; fresh_ <= batch; ++fresh_) {
      if (fresh_ != batch) owed_.insert(fresh_);
    }
    owed_.erase(batch);
  }

  // The first that is neither done nor among `taken`.
  int64_t FirstBut(const std::set<int64_t>& taken) const {
    for (const int64_t batch : owed_) {
      if (!taken.contains(batch)) return batch;
    }
    int64_t batch = fresh_;
    while (taken.contains(batch)) ++batch;
    return batch;
  }

 private:
  // None from `fresh_` on is done, and all before it but these are.
  std::set<int64_t> owed_;
  int64_t fresh_ = 0;
};

// Where a run stands. All parts of the coordinator work on this.
struct RunState {
  enum class Phase : uint8_t { kGathering, kTraining, kSaving, kEnded };

  RunState(v1::Job its_job, CoordinatorOptions its_options, std::optional<StoredCheckpoint> stored);

  // Gives up the attempts under way, saves what has been committed, and then ends.
  void RequestStop(Termination termination);
  void StopOnError(absl::Status status);

  // The job, with what the run has found out about the task.
  v1::Job JobAsRun() const;
  void MoveTo(const v1::Position& position);
  // Takes what the devices saw in the stream as they read a batch that is about to count.
  absl::Status NoteStream(int64_t batch, const v1::StreamNotes& notes);
  void DecideOnEvaluation() { evaluation_due = evaluation_size > 0 && plan.EvaluatesAfter(steps); }
  v1::TrainingProgress Progress() const;
  bool updates_on_devices() const { return partition.sums_only(); }
  bool is_at_end() const { return (stopped || plan.EndsAt(steps)) && !evaluation_due; }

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
  // As in UpdateSite.
  std::string update_reason;
  Plan plan;
  int64_t evaluation_size = 0;

  // What has been committed. The version is 0 until the shards have weights.
  uint64_t version = 0;
  ModelStateStore model_state;
  std::set<std::string> unfrozen;
  std::string changed_parameter;
  Lineage lineage = options.lineage;
  int64_t steps = 0;
  BatchLedger batches;
  StreamBookmarks bookmarks{job};
  bool evaluation_due = false;
  // As in v1::Position.
  v1::EarlyStopState early_stop;
  bool stopped = false;
  std::string record;
  SkippedSteps skipped;
  LossScale loss_scale;
  // The checkpoint is of the finished run, so only the final model is left to write.
  bool resumes_at_end = false;
};

}  // namespace gradsum
