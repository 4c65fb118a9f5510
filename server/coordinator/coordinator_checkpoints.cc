#include <utility>

#include <absl/strings/str_cat.h>

#include "common/step/agreement.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {

void Coordinator::FitToCheckpoint(const v1::Checkpoint& checkpoint, v1::Description& description) {
  const v1::Description& saved = checkpoint.model();
  for (const auto& [key, text] : IdentityDifferences(saved, description)) {
    Say(absl::StrCat("going on with a change of ", key, " since the checkpoint"));
    // So that the next resume needs no --allow-change.
    if (job_.checkpoint().enabled()) checkpoints_.Demand();
    if (key != "eval") continue;
    checkpoints_.ForgetBest();
    if (steps_ == plan_.total_steps()) evaluation_due_ = true;
  }
  if (description.init_checksum().empty() && !job_.init().empty()) {
    description.set_init_checksum(saved.init_checksum());
  }
  // The same order of parameters gives the same chunks, and so the same bits.
  *description.mutable_schema() = saved.schema();
}

// Members that were told that training is done don't wait long for a server that died just then.
bool Coordinator::FinishWithoutMembers() {
  const bool awaited_in_vain =
      roster_.workers.empty() || std::ssize(roster_.shards) < options_.shards;
  if (!resumes_at_end_ || !awaited_in_vain || now_ < 2 * options_.patience) return false;
  Say("training is done, so the job ends without the members that haven't come");
  phase_ = Phase::kSaving;
  commands_.emplace_back(SaveModelFromCheckpoint{});
  return true;
}

void Coordinator::StartRestore(const StoredCheckpoint& stored) {
  attempt_ = Open(Attempt::Kind::kRestore, {}, {});
  kept_ = KeptStore(stored.checkpoint.model(), last_attempt_);
  kept_.Restore(stored);
  commands_.emplace_back(RestoreShards{last_attempt_, WorkerSetup()});
}

bool Coordinator::TendCheckpoints(bool finished) {
  const bool ending = finished || winding_down_;
  const v1::Position position = Position();
  using Activity = CheckpointPolicy::Activity;
  Activity activity = roster_.workers.empty() ? Activity::kIdle : Activity::kTraining;
  if (ending) activity = Activity::kEnding;
  const bool is_proven = finished || steps_ - skipped_.in_a_row() > checkpoints_.saved_steps();
  if (!checkpoint_ && is_proven && checkpoints_.TakePruningOwed()) {
    commands_.emplace_back(PruneCheckpoints{checkpoints_.saved(), job_.checkpoint().keep()});
  }
  if (!skipped_.diverged() && checkpoints_.IsDue(position, now_, activity)) {
    if (checkpoint_) return false;
    checkpoints_.Begin(position, activity);
    const std::vector<MemberId> shards = roster_.FirstShards(shards_in_use_);
    checkpoint_ = {.write = {version_, WorkerSetup(), kept_.Snapshot()},
                   .unheld = {shards.begin(), shards.end()}};
    checkpoint_->write.options = {kept_.Unchanged(), checkpoints_.ToKeep(position)};
    v1::Checkpoint& checkpoint = checkpoint_->write.checkpoint;
    *checkpoint.mutable_job() = JobWithUnfrozen();
    kept_.AddAttributesTo(checkpoint);
    *checkpoint.mutable_model() = model_.value_or(v1::Description());
    *checkpoint.mutable_position() = position;
    HoldOnShards(version_);
  }
  if (!checkpoint_) return true;
  // A shard has room for two versions, so a step from any later one would overwrite this.
  return !ending && (checkpoint_->unheld.empty() || checkpoint_->write.version == version_);
}

void Coordinator::OnHeld(MemberId shard, int64_t number) {
  if (checkpoint_ && number == last_hold_ && checkpoint_->unheld.erase(shard) > 0 &&
      checkpoint_->unheld.empty()) {
    commands_.emplace_back(checkpoint_->write);
  }
}

Commands Coordinator::OnCheckpointEnded(const absl::Status& status) {
  if (!checkpoint_ || phase_ == Phase::kEnded) return {};
  checkpoints_.End(status.ok(), now_);
  if (absl::IsAborted(status)) {
    skipped_.NoteNonFiniteWeights();
    WindDown({status});
  } else if (!status.ok()) {
    const int64_t saved = checkpoints_.saved_steps();
    Warn(absl::StrCat("no checkpoint of step ", checkpoint_->write.checkpoint.position().steps(),
                      ": ", status.message(),
                      saved > 0 ? absl::StrCat(". That of step ", saved, " remains") : ""));
  }
  checkpoint_.reset();
  HoldOnShards(0);
  return Flush();
}

void Coordinator::HoldOnShards(uint64_t version) {
  ++last_hold_;
  for (const MemberId id : roster_.FirstShards(shards_in_use_)) {
    v1::Hold& hold = *ToShard(id).mutable_hold();
    hold.set_version(version);
    hold.set_number(last_hold_);
  }
}

v1::Job Coordinator::JobWithUnfrozen() const {
  v1::Job job = job_;
  for (const std::string& name : unfrozen_) job.add_unfrozen(name);
  return job;
}

v1::Position Coordinator::Position() const {
  v1::Position position;
  position.set_steps(steps_);
  batches_.AddTo(position);
  position.set_evaluation_due(evaluation_due_);
  skipped_.AddTo(position);
  if (plan_.origin().steps() > 0) *position.mutable_origin() = plan_.origin();
  *position.mutable_loss_scale() = loss_scale_.State();
  if (checkpoints_.best().step() > 0) *position.mutable_best() = checkpoints_.best();
  return position;
}

}  // namespace gradsum
