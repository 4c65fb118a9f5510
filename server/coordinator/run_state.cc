#include "server/coordinator/run_state.h"

#include <utility>

namespace gradsum {

RunState::RunState(v1::Job its_job, CoordinatorOptions its_options,
                   std::optional<StoredCheckpoint> stored)
    : job(std::move(its_job)),
      options(std::move(its_options)),
      resume(std::move(stored)),
      skipped(job.max_skipped(), resume ? resume->checkpoint.position() : v1::Position()) {
  if (!resume) return;
  const v1::Checkpoint& saved = resume->checkpoint;
  const bool has_changes = !options.identity.allowed_changes.empty();
  unfrozen.insert(saved.job().unfrozen().begin(), saved.job().unfrozen().end());
  if (has_changes) skipped.ForgiveIfTooMany();
  steps = saved.position().steps();
  batches = BatchLedger(saved.position());
  evaluation_due = saved.position().evaluation_due();
  loss_scale = LossScale(saved.position().loss_scale());
  // Admission makes the run's own plan, since only a worker can tell if the data has changed size.
  const absl::StatusOr<Plan> resumed = Plan::Resume(job, saved.model().train().size(), saved);
  const absl::StatusOr<Plan> earlier = Plan::Of(saved);
  if (!resumed.ok() || !earlier.ok() || steps != resumed->total_steps()) return;
  // The job may have been shortened to end here.
  if (saved.model().eval().size() > 0 && !earlier->EvaluatesAfter(steps)) evaluation_due = true;
  resumes_at_end = !evaluation_due && skipped.in_a_row() == 0 && !has_changes;
}

void RunState::RequestStop(Termination termination) {
  // A reason to end for good outranks one to start over.
  if (!stopping || (stopping->rejoin && !termination.rejoin)) stopping = std::move(termination);
}

void RunState::StopOnError(absl::Status status) {
  if (!status.ok()) RequestStop({std::move(status)});
}

v1::Job RunState::JobWithUnfrozen() const {
  v1::Job result = job;
  for (const std::string& name : unfrozen) result.add_unfrozen(name);
  return result;
}

}  // namespace gradsum
