#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "server/coordinator/checkpoint_schedule.h"
#include "server/coordinator/membership.h"
#include "server/coordinator/run_state.h"

namespace gradsum {

// Saves the run while it trains, and restores it. For a checkpoint, the shards are first asked to
// hold the committed version. Once all have confirmed that, the host is told to write it.
class Checkpointer {
 public:
  Checkpointer(RunState& run, Membership& members);

  // Makes a description that resumes from `checkpoint` fit it.
  void Reconcile(const v1::Checkpoint& checkpoint, v1::Description& description);
  void Restore(const StoredCheckpoint& stored, uint64_t version);

  // Begins a checkpoint if one is due. Returns false if the next attempt has to wait for one.
  bool Advance(bool finished);
  void OnHeld(MemberId shard, int64_t number);
  void OnEnded(const absl::Status& status);

  CheckpointSchedule& schedule() { return schedule_; }
  int64_t saved_steps() const { return schedule_.saved_steps(); }
  v1::Position Position() const;
  // What the checkpoint under way is waiting for. Empty if there is none.
  std::string WaitingFor() const;

 private:
  void HoldOnShards(uint64_t version);

  RunState& run_;
  Membership& members_;
  CheckpointSchedule schedule_;
  std::optional<WriteCheckpoint> open_;
  // The shards that have yet to confirm the hold of this number.
  std::set<MemberId> unconfirmed_;
  int64_t last_hold_ = 0;
};

}  // namespace gradsum
