#include "server/coordinator/checkpointer.h"

#include <absl/strings/str_cat.h>

#include "common/protocol/agreement.h"

namespace gradsum {

Checkpointer::Checkpointer(RunState& run, Membership& members)
    : run_(run),
      members_(members),
      schedule_(run.job.checkpoint(),
                run.resume ? run.resume->checkpoint.position() : v1::Position()) {}

void Checkpointer::Reconcile(const v1::Checkpoint& checkpoint, v1::Description& description) {
  const v1::Description& saved = checkpoint.model();
  for (const auto& [key, text] : IdentityDifferences(saved, description)) {
    run_.out.Say(absl::StrCat("going on with a change of ", key, " since the checkpoint"));
    // So that the next resume needs no --allow-change.
    if (run_.job.checkpoint().enabled()) schedule_.Demand();
    if (key != "eval") continue;
    schedule_.ForgetBest();
    if (run_.steps == run_.plan.total_steps()) run_.evaluation_due = true;
  }
  if (description.init_checksum().empty() && !run_.job.init().empty()) {
    description.set_init_checksum(saved.init_checksum());
  }
  // The same order of parameters gives the same chunks, and so the same bits.
  *description.mutable_schema() = saved.schema();
}

void Checkpointer::Restore(const StoredCheckpoint& stored, uint64_t version) {
  run_.model_state = ModelStateStore(stored.checkpoint.model(), version);
  run_.model_state.Restore(stored);
  run_.out.Add<IoRequest>(RestoreShards{version, members_.WorkerSetup()});
}

bool Checkpointer::Advance(bool finished) {
  using Activity = CheckpointSchedule::Activity;
  const bool ending = finished || run_.stopping;
  Activity activity = members_.workers.empty() ? Activity::kIdle : Activity::kTraining;
  if (ending) activity = Activity::kEnding;
  const bool last_is_sound = finished || run_.steps - run_.skipped.in_a_row() > saved_steps();
  if (!open_ && last_is_sound && schedule_.TakePruningOwed()) {
    run_.out.Add<IoRequest>(PruneCheckpoints{schedule_.saved(), run_.job.checkpoint().keep()});
  }
  const v1::Position position = Position();
  if (!run_.skipped.diverged() && schedule_.IsDue(position, run_.now, activity)) {
    if (open_) return false;
    schedule_.Begin(position, activity);
    WriteCheckpoint& write = open_.emplace(
        WriteCheckpoint{run_.version, members_.WorkerSetup(), run_.model_state.Snapshot()});
    write.options = {run_.model_state.Unchanged(), schedule_.ToKeep(position)};
    *write.checkpoint.mutable_job() = run_.JobWithUnfrozen();
    *write.checkpoint.mutable_model() = run_.model.value_or(v1::Description());
    *write.checkpoint.mutable_position() = position;
    run_.model_state.AddAttributesTo(write.checkpoint);
    HoldOnShards(run_.version);
  }
  // A shard has room for two versions, so a step from a later version would overwrite this one.
  return !open_ || (!ending && (unconfirmed_.empty() || open_->version == run_.version));
}

void Checkpointer::OnHeld(MemberId shard, int64_t number) {
  if (open_ && number == last_hold_ && unconfirmed_.erase(shard) > 0 && unconfirmed_.empty()) {
    run_.out.Add<IoRequest>(*open_);
  }
}

void Checkpointer::OnEnded(const absl::Status& status) {
  if (!open_) return;
  const int64_t steps = open_->checkpoint.position().steps();
  open_.reset();
  schedule_.End(status.ok(), run_.now);
  if (absl::IsAborted(status)) {
    run_.skipped.NoteNonFiniteWeights();
    run_.StopOnError(status);
  } else if (!status.ok()) {
    run_.out.Warn(absl::StrCat(
        "no checkpoint of step ", steps, ": ", status.message(),
        saved_steps() > 0 ? absl::StrCat(". That of step ", saved_steps(), " remains") : ""));
  }
  HoldOnShards(0);
}

void Checkpointer::HoldOnShards(uint64_t version) {
  ++last_hold_;
  for (const MemberId id : members_.ShardsInUse()) {
    unconfirmed_.insert(id);
    v1::Hold& hold = *run_.out.ToShard(id).mutable_hold();
    hold.set_version(version);
    hold.set_number(last_hold_);
  }
}

v1::Position Checkpointer::Position() const {
  v1::Position position;
  position.set_steps(run_.steps);
  run_.batches.AddTo(position);
  position.set_evaluation_due(run_.evaluation_due);
  run_.skipped.AddTo(position);
  if (run_.plan.origin().steps() > 0) *position.mutable_origin() = run_.plan.origin();
  *position.mutable_loss_scale() = run_.loss_scale.State();
  if (schedule_.best().step() > 0) *position.mutable_best() = schedule_.best();
  return position;
}

std::string Checkpointer::WaitingFor() const {
  if (!open_) return "";
  if (unconfirmed_.empty()) return "a checkpoint to be written";
  return members_.NamesOf({unconfirmed_.begin(), unconfirmed_.end()}) + " in a checkpoint";
}

}  // namespace gradsum
