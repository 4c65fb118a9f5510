#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "server/coordinator/membership.h"

namespace gradsum {

class StateKeeper;

// Saves the run when the job's `checkpoint` settings call for it. For a
// checkpoint, the shards are first asked to hold the committed version. Once all have confirmed
// that, the host is told to write it.
class Checkpointer {
 public:
  Checkpointer(RunState& run, Membership& members);

  // Makes a description that resumes from `checkpoint` fit it.
  void Reconcile(const v1::Checkpoint& checkpoint, v1::Description& description);
  // For a run that goes on from a later position than its checkpoint's.
  void MoveTo(const v1::Position& position);

  void StartTimer();
  // kInvalidArgument, with the choices, if the record lacks the key that the best is chosen by.
  absl::Status NoteEvaluation(const Record& record);
  // Makes a checkpoint due now, whatever the settings say.
  void Demand() { demanded_ = true; }

  // Begins a checkpoint if one is due. Returns false if the next attempt has to wait for one.
  bool Advance(bool finished, StateKeeper& keeper);
  void OnHeld(MemberId shard, int64_t number);
  void OnEnded(const absl::Status& status);

  // A restart would lose nothing.
  bool HasLatest() const;
  bool is_pending() const { return demanded_ || open_; }
  bool last_failed() const { return failed_; }
  // Where a restart would resume.
  int64_t saved_steps() const { return saved_.steps(); }
  v1::Position Position() const;
  // What the checkpoint under way is waiting for. Empty if there is none.
  std::string WaitingFor() const;

 private:
  bool IsDue(bool ending) const;
  void Begin(bool ending, StateKeeper& keeper);
  void HoldOnShards(uint64_t version);

  RunState& run_;
  Membership& members_;
  const v1::Checkpointing& rules_;

  v1::Best best_;
  // Of the last checkpoint that was begun, and that was written.
  v1::Position begun_;
  v1::Position saved_;
  bool begun_at_end_ = false;
  bool failed_ = false;
  bool demanded_ = false;
  // The last checkpoint has left more than `keep`, until it has proved sound.
  bool pruning_owed_ = false;
  absl::Duration next_time_ = absl::InfiniteDuration();

  std::optional<WriteCheckpoint> open_;
  // The shards that have yet to confirm the hold of this number.
  std::set<MemberId> unconfirmed_;
  int64_t last_hold_ = 0;
};

}  // namespace gradsum
