#pragma once

#include <cstdint>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "gradsum/v1/checkpoint.pb.h"
#include "server/metrics/record.h"

namespace gradsum {

// Says when a job's `checkpoint` settings call for one, and which is the best. Times are from any
// fixed start.
class CheckpointPolicy {
 public:
  // `resumed` is that of the checkpoint that the job starts from, or empty.
  CheckpointPolicy(v1::Checkpointing rules, const v1::Position& resumed);

  void StartTimer(absl::Duration now);

  // kNotFound, with the choices, if the record lacks the key that the best is chosen by.
  absl::Status NoteEvaluation(const Record& record);

  // With `at_a_halt`, any progress is worth saving.
  bool IsDue(const v1::Position& position, absl::Duration now, bool at_a_halt) const;

  void Begin(const v1::Position& position);
  void End(bool written, absl::Duration now);

  const v1::Best& best() const { return best_; }
  // Where a restart would resume.
  int64_t saved_steps() const { return saved_.steps(); }

 private:
  const v1::Checkpointing rules_;
  v1::Best best_;
  // Of the last checkpoint that was begun, and that was written.
  v1::Position begun_;
  v1::Position saved_;
  absl::Duration next_time_ = absl::InfiniteDuration();
};

}  // namespace gradsum
