#include "server/coordinator/run_state.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/agreement.h"
#include "server/coordinator/early_stop.h"

namespace gradsum {
namespace {

bool AreAlike(const google::protobuf::Map<int64_t, v1::FieldDigest>& digests) {
  return digests.size() > 1 && std::all_of(digests.begin(), digests.end(), [&](const auto& one) {
           return DigestsMatch(digests.begin()->second, one.second);
         });
}

}  // namespace

RunState::RunState(v1::Job its_job, CoordinatorOptions its_options,
                   std::optional<StoredCheckpoint> stored)
    : job(std::move(its_job)),
      options(std::move(its_options)),
      resume(std::move(stored)),
      evaluation_due(job.evaluation().at_start()),
      skipped(job.max_skipped(), {}) {
  if (!resume) return;
  const v1::Checkpoint& saved = resume->checkpoint;
  const bool has_changes = !options.identity.allowed_changes.empty();
  unfrozen.insert(saved.job().unfrozen().begin(), saved.job().unfrozen().end());
  changed_parameter = saved.job().changed_parameter();
  MoveTo(saved.position());
  if (!options.identity.allowed_changes.contains("data") &&
      job.stream_shards() == saved.job().stream_shards()) {
    bookmarks.Add(saved.bookmarks());
  }
  if (has_changes) skipped.ForgiveIfTooMany();
  if (has_changes && std::exchange(stopped, false)) early_stop.clear_evaluations_since();
  if (HasRunOutOfPatience(saved.job().early_stop(), early_stop) &&
      !HasRunOutOfPatience(job.early_stop(), early_stop)) {
    stopped = false;
  }
  resumes_at_end = stopped && !evaluation_due && skipped.in_a_row() == 0;
  // Admission makes the run's own plan, since only a worker can tell if the data has changed size.
  const absl::StatusOr<Plan> resumed = Plan::Resume(job, saved.model().train(), saved);
  const absl::StatusOr<Plan> earlier = Plan::Of(saved);
  if (!resumed.ok() || !earlier.ok() || stopped || !resumed->EndsAt(steps)) return;
  // The job may have been shortened to end here.
  if (saved.model().eval().size() > 0 && !earlier->EvaluatesAfter(steps)) evaluation_due = true;
  resumes_at_end = !evaluation_due && skipped.in_a_row() == 0 && !has_changes;
}

void RunState::MoveTo(const v1::Position& position) {
  steps = position.steps();
  plan.MoveTo(position.origin());
  batches = BatchLedger(position);
  evaluation_due = position.evaluation_due();
  early_stop = position.early_stop();
  stopped = position.stopped();
  record = position.record();
  skipped = SkippedSteps(job.max_skipped(), position);
  loss_scale = LossScale(position.loss_scale());
}

absl::Status RunState::NoteStream(int64_t batch, const v1::StreamNotes& notes) {
  if (job.stream_shards() > 1 && plan.Batch(batch).begin() == 0 && AreAlike(notes.digests())) {
    return BadInput(
        "all shards of the training stream begin with the same samples.\nFix: have shard(count, "
        "index) return another part for each index. A stream that makes its samples up needs a "
        "generator that is seeded with that index");
  }
  bookmarks.Add(notes.bookmarks());
  // No one device reads all shards, so only their notes together show the epoch's end.
  const bool goes_on = job.drop_last() ? !notes.runs_short() : notes.goes_on();
  if (job.stream_shards() == 0 || goes_on) return absl::OkStatus();
  v1::EpochFacts facts;
  facts.set_epoch(plan.Batch(batch).epoch());
  facts.set_size(plan.Batch(batch).end());
  return plan.Learn(facts).status();
}

v1::TrainingProgress RunState::Progress() const {
  v1::TrainingProgress progress;
  progress.set_steps_done(steps);
  progress.set_epochs_done(plan.EpochsDone(steps));
  progress.set_steps_per_epoch(plan.steps_per_epoch());
  progress.set_total_steps(plan.total_steps());
  progress.set_record(record);
  return progress;
}

void RunState::RequestStop(Termination termination) {
  // A reason to end for good outranks one to start over.
  if (!stopping || (stopping->rejoin && !termination.rejoin)) stopping = std::move(termination);
}

void RunState::StopOnError(absl::Status status) {
  if (!status.ok()) RequestStop({std::move(status)});
}

v1::Job RunState::JobAsRun() const {
  v1::Job result = job;
  result.set_changed_parameter(changed_parameter);
  for (const std::string& name : unfrozen) result.add_unfrozen(name);
  return result;
}

}  // namespace gradsum
