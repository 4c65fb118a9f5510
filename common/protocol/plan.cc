#include "common/protocol/plan.h"

#include <limits>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/protocol/shares.h"

namespace gradsum {

absl::StatusOr<Plan> Plan::Create(const v1::Job& job, int64_t dataset_size,
                                  const v1::PlanOrigin& origin) {
  if (dataset_size <= 0) return BadInput("the task's training set is empty");
  if (job.drop_last() && dataset_size < job.batch_size()) {
    return BadInput("drop_last leaves no batch: batch_size is ", job.batch_size(),
                    " and the training set has ", dataset_size, " samples");
  }
  Plan plan;
  plan.evaluation_ = job.evaluation();
  if (!job.has_evaluation()) plan.evaluation_.set_every_epochs(1);
  plan.group_size_ = job.group_size();
  plan.dataset_size_ = dataset_size;
  plan.batch_size_ = std::min(job.batch_size(), dataset_size);
  const auto batches_in = [&](int64_t samples) {
    return (samples + (job.drop_last() ? 0 : plan.batch_size_ - 1)) / plan.batch_size_;
  };
  plan.steps_per_epoch_ = batches_in(dataset_size);
  plan.origin_ = origin;
  plan.steps_passed_ =
      plan.steps_per_epoch_ - batches_in(std::max<int64_t>(dataset_size - origin.samples(), 0));
  if (job.epochs() > std::numeric_limits<int64_t>::max() / plan.steps_per_epoch_) {
    return BadInput(job.epochs(), " epochs are more steps than can be counted");
  }
  const int64_t steps_of_epochs =
      (job.epochs() - origin.epoch()) * plan.steps_per_epoch_ - plan.StepsIntoEpochs(0);
  plan.total_steps_ = job.steps() > 0 ? job.steps() : steps_of_epochs;
  return plan;
}

absl::StatusOr<Plan> Plan::Of(const v1::Checkpoint& checkpoint) {
  return Create(checkpoint.job(), checkpoint.model().train().size(),
                checkpoint.position().origin());
}

absl::StatusOr<Plan> Plan::Resume(const v1::Job& job, int64_t dataset_size,
                                  const v1::Checkpoint& checkpoint) {
  GRADSUM_ASSIGN_OR_RETURN(const Plan earlier, Of(checkpoint));
  const int64_t taken = checkpoint.position().steps();
  v1::PlanOrigin origin = earlier.origin_;
  if (job.batch_size() != checkpoint.job().batch_size() || dataset_size != earlier.dataset_size_ ||
      job.drop_last() != checkpoint.job().drop_last()) {
    if (!checkpoint.position().owed_batches().empty()) {
      return BadInput("in async mode the batches can change only at the end of an epoch; let the ",
                      "job run to there first, with `epochs`");
    }
    const v1::Range next = earlier.UnboundedBatch(taken);
    origin.set_steps(taken);
    origin.set_epoch(next.epoch());
    origin.set_samples(next.begin());
  }
  GRADSUM_ASSIGN_OR_RETURN(Plan plan, Create(job, dataset_size, origin));
  if (taken <= plan.total_steps()) return plan;
  return BadInput("the job now has ", Counted(std::max<int64_t>(plan.total_steps(), 0), "step"),
                  ", but the run has already taken ", taken);
}

bool Plan::IsFull(int64_t step) const { return SizeOf(Batch(step)) == batch_size_; }

int64_t Plan::EpochOfLast(int64_t steps) const {
  const v1::Range next = UnboundedBatch(steps);
  return next.epoch() + (next.begin() > 0 ? 1 : 0);
}

bool Plan::EvaluatesAfter(int64_t steps) const {
  if (steps == total_steps_) return true;
  if (steps == 0) return evaluation_.at_start();
  const auto is_multiple = [](int64_t count, int64_t every) {
    return every > 0 && count % every == 0;
  };
  const v1::Range next = UnboundedBatch(steps);
  return is_multiple(steps, evaluation_.every_steps()) ||
         (next.begin() == 0 && is_multiple(next.epoch(), evaluation_.every_epochs()));
}

int64_t Plan::NextBarrier(int64_t steps) const {
  int64_t more =
      std::min(steps_per_epoch_ - StepsIntoEpochs(steps) % steps_per_epoch_, total_steps_ - steps);
  if (const int64_t every = evaluation_.every_steps(); every > 0) {
    more = std::min(more, every - steps % every);
  }
  return steps + more;
}

v1::Range Plan::Batch(int64_t step) const {
  return step < total_steps_ ? InGroups(UnboundedBatch(step), group_size_) : v1::Range();
}

v1::Range Plan::UnboundedBatch(int64_t step) const {
  v1::Range batch;
  batch.set_step(step);
  if (step >= origin_.steps()) {
    const int64_t later_epochs = StepsIntoEpochs(step) / steps_per_epoch_;
    batch.set_epoch(origin_.epoch() + later_epochs);
    batch.set_begin(later_epochs == 0 ? origin_.samples() + (step - origin_.steps()) * batch_size_
                                      : StepsIntoEpochs(step) % steps_per_epoch_ * batch_size_);
  }
  batch.set_end(std::min(batch.begin() + batch_size_, dataset_size_));
  return batch;
}

}  // namespace gradsum
