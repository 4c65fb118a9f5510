#include "server/coordinator/checkpointer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "common/config/best_value.h"
#include "common/protocol/agreement.h"
#include "server/coordinator/state_keeper.h"

namespace gradsum {

Checkpointer::Checkpointer(RunState& run, Membership& members)
    : run_(run), members_(members), rules_(run.job.checkpoint()) {
  if (run.resume) begun_ = saved_ = run.resume->checkpoint.position();
  // What was best by another rule says nothing.
  if (saved_.best().rule().SerializeAsString() != rules_.best().SerializeAsString()) {
    saved_.clear_best();
  }
  best_ = saved_.best();
}

void Checkpointer::Reconcile(const v1::Checkpoint& checkpoint, v1::Description& description) {
  const v1::Description& saved = checkpoint.model();
  bool has_other_values =
      checkpoint.job().evaluation().batch_size() != run_.job.evaluation().batch_size();
  const auto differences = IdentityDifferences(saved, description);
  for (const auto& [key, text] : differences) {
    run_.out.Say(absl::StrCat("going on with a change of ", key, " since the checkpoint"));
    has_other_values |= key == "eval";
  }
  // So that the next resume needs no --allow-change.
  if (rules_.enabled() && (has_other_values || !differences.empty())) Demand();
  if (has_other_values) {
    saved_.clear_best();
    best_.Clear();
    run_.early_stop.Clear();
    if (run_.plan.EndsAt(run_.steps)) run_.evaluation_due = true;
  }
  if (description.init_checksum().empty() && !run_.job.init().empty()) {
    description.set_init_checksum(saved.init_checksum());
  }
  // The same order of parameters gives the same chunks, and so the same bits.
  *description.mutable_schema() = saved.schema();
}

void Checkpointer::MoveTo(const v1::Position& position) {
  // A best step whose checkpoint was never written can still get one only if it is the latest.
  if (position.best().step() == position.steps()) best_ = position.best();
}

bool Checkpointer::HasLatest() const {
  return run_.steps == saved_.steps() && (run_.evaluation_due == saved_.evaluation_due() ||
                                          (run_.steps == 0 && run_.evaluation_due));
}

void Checkpointer::StartTimer() {
  if (rules_.every_minutes() > 0) next_time_ = run_.now + absl::Minutes(rules_.every_minutes());
}

absl::Status Checkpointer::NoteEvaluation(const Record& record) {
  const v1::BestRule& rule = rules_.best();
  if (!rules_.enabled() || rule.key().empty()) return absl::OkStatus();
  GRADSUM_ASSIGN_OR_RETURN(const double value,
                           BestValue(rule, record.loss, record.losses, record.metrics));
  const bool better = rule.maximize() ? value > best_.value() : value < best_.value();
  if (std::isfinite(value) && (best_.step() == 0 || better)) {
    *best_.mutable_rule() = rule;
    best_.set_value(value);
    best_.set_step(record.step);
  }
  return absl::OkStatus();
}

// With no workers, or at the end, any progress is worth saving. A checkpoint that failed is tried
// again by the timer, and once at the end. While steps are being skipped, the weights may have
// diverged, so one that is due by the steps or the timer waits.
bool Checkpointer::IsDue(bool ending) const {
  const int64_t steps = run_.steps;
  if (demanded_) return true;
  if (!rules_.enabled() || steps == 0) return false;
  if (steps == begun_.steps() && run_.evaluation_due == begun_.evaluation_due()) {
    return failed_ && (run_.now >= next_time_ || (ending && !begun_at_end_));
  }
  if (ending || members_.workers.empty()) return true;
  if (run_.skipped.in_a_row() > 0 && best_.step() != steps) return false;
  if (run_.now >= next_time_) return true;
  // The evaluation comes first, since it may make this one the best.
  if (run_.evaluation_due) return false;
  // A round of local steps may go past a multiple.
  const int64_t every = rules_.every_steps();
  return best_.step() == steps ||
         (every > 0 && (steps % every == 0 || steps / every > begun_.steps() / every));
}

void Checkpointer::Begin(bool ending, StateKeeper& keeper) {
  begun_ = Position();
  begun_at_end_ = ending;
  failed_ = demanded_ = false;
  next_time_ = absl::InfiniteDuration();
  // Until a later step commits, these weights may prove to have diverged, so this checkpoint never
  // becomes the only one. 0 keeps all.
  const int64_t keep = run_.skipped.in_a_row() > 0 ? 0 : std::max<int64_t>(rules_.keep(), 2);
  WriteCheckpoint& write = open_.emplace(WriteCheckpoint{run_.version, members_.WorkerSetup()});
  write.options.keep = keep;
  *write.checkpoint.mutable_job() = run_.JobAsRun();
  *write.checkpoint.mutable_model() = run_.model.value_or(v1::Description());
  *write.checkpoint.mutable_position() = begun_;
  run_.bookmarks.AddTo(*write.checkpoint.mutable_bookmarks());
  keeper.BeginCheckpoint(write);
  HoldOnShards(run_.version);
}

bool Checkpointer::Advance(bool finished, StateKeeper& keeper) {
  const bool ending = finished || run_.stopping;
  const bool last_is_sound = finished || run_.steps - run_.skipped.in_a_row() > saved_steps();
  if (!open_ && last_is_sound && std::exchange(pruning_owed_, false)) {
    run_.out.Add<IoRequest>(PruneCheckpoints{saved_, rules_.keep()});
  }
  if (!run_.skipped.diverged() && !keeper.IsLost() && IsDue(ending)) {
    if (open_ || !keeper.PrepareSave()) return false;
    Begin(ending, keeper);
  }
  // A shard has room for two versions, so a step from a later version would overwrite this one.
  // Where the devices update, this version's own step overwrites rows as soon as it commits.
  const bool has_room = !run_.updates_on_devices() || run_.partition.schema().tables().empty();
  return !open_ ||
         (!ending && (unconfirmed_.empty() || (has_room && open_->version == run_.version)));
}

void Checkpointer::OnHeld(MemberId shard, int64_t number) {
  if (open_ && number == last_hold_ && unconfirmed_.erase(shard) > 0 && unconfirmed_.empty()) {
    run_.out.Add<IoRequest>(*open_);
  }
}

void Checkpointer::OnEnded(const absl::Status& status) {
  if (!open_) return;
  failed_ = !status.ok();
  if (status.ok()) {
    saved_ = begun_;
    pruning_owed_ = rules_.enabled() && open_->options.keep != rules_.keep();
  } else if (best_.step() == begun_.steps()) {
    best_ = saved_.best();
  }
  open_.reset();
  StartTimer();
  if (absl::IsAborted(status)) {
    run_.skipped.NoteNonFiniteWeights();
    run_.StopOnError(status);
  } else if (!status.ok()) {
    run_.out.Warn(absl::StrCat(
        "no checkpoint of step ", begun_.steps(), ": ", status.message(),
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
  if (run_.job.has_early_stop()) *position.mutable_early_stop() = run_.early_stop;
  position.set_stopped(run_.stopped);
  position.set_record(run_.record);
  if (run_.plan.origin().ByteSizeLong() > 0) *position.mutable_origin() = run_.plan.origin();
  *position.mutable_loss_scale() = run_.loss_scale.State();
  if (best_.step() > 0) *position.mutable_best() = best_;
  return position;
}

std::string Checkpointer::WaitingFor() const {
  if (!open_) return "";
  if (unconfirmed_.empty()) return "a checkpoint to be written";
  return members_.NamesOf({unconfirmed_.begin(), unconfirmed_.end()}) + " in a checkpoint";
}

}  // namespace gradsum
