#include <utility>

#include "common/base/status.h"
#include "common/step/agreement.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {

absl::Status Coordinator::FitToCheckpoint(const v1::Checkpoint& checkpoint,
                                          v1::Description& description) {
  // A mended bug or a new evaluation set is a good reason to restart a job.
  const v1::Description& saved = checkpoint.model();
  v1::Description wanted = saved;
  wanted.set_source_hash(description.source_hash());
  *wanted.mutable_eval() = description.eval();
  if (const absl::Status status = CheckAgreement(wanted, description); !status.ok()) {
    return BadInput("the task differs from the one in the checkpoint: ", status.message(),
                    ". To start afresh, choose another --out");
  }
  if (saved.source_hash() != description.source_hash()) {
    Warn("the task's source file has changed since the checkpoint");
  }
  if (saved.eval().SerializeAsString() != description.eval().SerializeAsString()) {
    Warn("the evaluation set has changed since the checkpoint");
  }
  // The same order of parameters gives the same chunks, and so the same bits.
  *description.mutable_schema() = saved.schema();
  return absl::OkStatus();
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

bool Coordinator::TendCheckpoints(bool ending) {
  const v1::Position position = Position();
  using Activity = CheckpointPolicy::Activity;
  Activity activity = roster_.workers.empty() ? Activity::kIdle : Activity::kTraining;
  if (ending) activity = Activity::kEnding;
  if (checkpoints_.IsDue(position, now_, activity)) {
    if (checkpoint_) return false;
    checkpoints_.Begin(position, activity);
    const std::vector<MemberId> shards = roster_.FirstShards(shards_in_use_);
    checkpoint_ = {.write = {version_, WorkerSetup(), kept_.Snapshot()},
                   .unheld = {shards.begin(), shards.end()}};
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
  if (!status.ok()) {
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
  position.set_skips_in_a_row(skips_in_a_row_);
  *position.mutable_loss_scale() = loss_scale_.State();
  if (checkpoints_.best().step() > 0) *position.mutable_best() = checkpoints_.best();
  return position;
}

}  // namespace gradsum
