#pragma once

#include <cstdint>
#include <utility>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "gradsum/v1/checkpoint.pb.h"
#include "server/metrics/record.h"

namespace gradsum {

// Says when a job's `checkpoint` settings call for one, and which is the best. Times are from any
// fixed start.
class CheckpointSchedule {
 public:
  // `resumed` is that of the checkpoint that the job starts from, or empty.
  CheckpointSchedule(v1::Checkpointing rules, const v1::Position& resumed);

  void StartTimer(absl::Duration now);

  // kInvalidArgument, with the choices, if the record lacks the key that the best is chosen by.
  absl::Status NoteEvaluation(const Record& record);

  // With no workers, or at the end, any progress is worth saving. A checkpoint that failed is tried
  // again by the timer, and once at the end. While steps are being skipped, the weights may have
  // diverged, so one that is due by the steps or the timer waits.
  enum class Activity : uint8_t { kTraining, kIdle, kEnding };
  bool IsDue(const v1::Position& position, absl::Duration now, Activity activity) const;

  // How many checkpoints stay once the one at `position` is written, or 0 for all. Until a later
  // step commits, its weights may prove to have diverged, so it never becomes the only one.
  int64_t ToKeep(const v1::Position& position) const;
  // True once after a checkpoint that has left more than `keep`. Ask when it has proved sound.
  bool TakePruningOwed() { return std::exchange(pruning_owed_, false); }

  // For another evaluation set.
  void ForgetBest();

  // Makes one due now, whatever the settings say.
  void Demand() { demanded_ = true; }

  void Begin(const v1::Position& position, Activity activity);
  void End(bool written, absl::Duration now);

  const v1::Best& best() const { return best_; }
  bool last_failed() const { return failed_; }
  // Where a restart would resume.
  const v1::Position& saved() const { return saved_; }
  int64_t saved_steps() const { return saved_.steps(); }

 private:
  const v1::Checkpointing rules_;
  v1::Best best_;
  // Of the last checkpoint that was begun, and that was written.
  v1::Position begun_;
  v1::Position saved_;
  bool begun_at_end_ = false;
  bool failed_ = false;
  bool demanded_ = false;
  bool pruning_owed_ = false;
  absl::Duration next_time_ = absl::InfiniteDuration();
};

}  // namespace gradsum
