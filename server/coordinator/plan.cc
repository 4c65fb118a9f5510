#include "server/coordinator/plan.h"

#include <algorithm>
#include <limits>

#include "common/base/status.h"
#include "common/step/shares.h"

namespace gradsum {

absl::StatusOr<Plan> Plan::Create(const v1::Job& job, int64_t dataset_size) {
  if (dataset_size <= 0) return BadInput("the task's training set is empty");
  if (job.drop_last() && dataset_size < job.batch_size()) {
    return BadInput("drop_last leaves no batch: batch_size is ", job.batch_size(),
                    " and the training set has ", dataset_size, " samples");
  }
  Plan plan;
  plan.group_size_ = job.group_size();
  plan.dataset_size_ = dataset_size;
  plan.batch_size_ = std::min(job.batch_size(), dataset_size);
  plan.steps_per_epoch_ =
      job.drop_last() ? dataset_size / plan.batch_size_ : (dataset_size - 1) / plan.batch_size_ + 1;
  if (job.epochs() > std::numeric_limits<int64_t>::max() / plan.steps_per_epoch_) {
    return BadInput(job.epochs(), " epochs are more steps than can be counted");
  }
  plan.total_steps_ = job.steps() > 0 ? job.steps() : job.epochs() * plan.steps_per_epoch_;
  return plan;
}

bool Plan::IsFull(int64_t step) const { return SizeOf(Batch(step)) == batch_size_; }

v1::Range Plan::Batch(int64_t step) const {
  v1::Range batch;
  if (step >= total_steps_) return batch;
  batch.set_epoch(step / steps_per_epoch_);
  batch.set_begin(step % steps_per_epoch_ * batch_size_);
  batch.set_end(std::min(batch.begin() + batch_size_, dataset_size_));
  return InGroups(batch, group_size_);
}

}  // namespace gradsum
