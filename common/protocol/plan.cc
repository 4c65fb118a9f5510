#include "common/protocol/plan.h"

#include <limits>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/protocol/limits.h"
#include "common/protocol/shares.h"

namespace gradsum {
namespace {

constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

}  // namespace

absl::StatusOr<Plan> Plan::Create(const v1::Job& job, const v1::DatasetSpec& data,
                                  const v1::PlanOrigin& origin) {
  Plan plan;
  plan.data_ = data;
  plan.batch_size_ = job.batch_size();
  plan.group_size_ = job.group_size();
  plan.drop_last_ = job.drop_last();
  plan.steps_ = job.steps();
  plan.epochs_ = job.epochs();
  plan.evaluation_ = job.evaluation();
  if (!job.has_evaluation()) plan.evaluation_.set_every_epochs(1);
  if (!EpochsMayDiffer(data)) {
    if (data.size() <= 0) return BadInput("the task's training set is empty");
    if (job.drop_last() && data.size() < job.batch_size()) {
      return BadInput("drop_last leaves no batch: batch_size is ", job.batch_size(),
                      " and the training set has ", data.size(), " samples");
    }
    plan.batch_size_ = std::min(job.batch_size(), data.size());
  }
  int64_t largest = data.size();
  for (const int64_t size : data.epoch_sizes()) largest = std::max(largest, size);
  if (job.epochs() > kNever / std::max<int64_t>(plan.BatchesIn(largest), 1)) {
    return BadInput(job.epochs(), " epochs are more steps than can be counted");
  }
  plan.SetOrigin(origin);
  return plan;
}

void Plan::SetOrigin(const v1::PlanOrigin& origin) {
  origin_ = origin;
  const bool differ = EpochsMayDiffer(data_);
  epoch_size_ = !differ ? data_.size() : origin.has_known() ? origin.known().size() : kMaxSamples;
  steps_per_epoch_ = std::max<int64_t>(BatchesIn(epoch_size_), 1);
  steps_passed_ =
      steps_per_epoch_ - BatchesIn(std::max<int64_t>(epoch_size_ - origin.samples(), 0));
  const int64_t epochs_left = epochs_ - origin.epoch();
  if (steps_ > 0) {
    last_step_ = steps_;
  } else if (!differ || (epochs_left == 1 && origin.has_known())) {
    last_step_ = epochs_left * steps_per_epoch_ - StepsIntoEpochs(0);
  } else {
    last_step_ = epochs_left > 0 ? kNever : origin.steps();
  }
}

absl::StatusOr<Plan> Plan::Of(const v1::Checkpoint& checkpoint) {
  return Create(checkpoint.job(), checkpoint.model().train(), checkpoint.position().origin());
}

absl::StatusOr<Plan> Plan::Resume(const v1::Job& job, const v1::DatasetSpec& data,
                                  const v1::Checkpoint& checkpoint) {
  GRADSUM_ASSIGN_OR_RETURN(const Plan earlier, Of(checkpoint));
  const int64_t taken = checkpoint.position().steps();
  v1::PlanOrigin origin = earlier.origin_;
  const bool has_other_data = data.size() != earlier.data_.size() ||
                              EpochsMayDiffer(data) != EpochsMayDiffer(earlier.data_);
  if (job.batch_size() != checkpoint.job().batch_size() || has_other_data ||
      job.drop_last() != checkpoint.job().drop_last()) {
    if (!checkpoint.position().owed_batches().empty()) {
      return BadInput("in async mode the batches can change only at the end of an epoch; let the ",
                      "job run to there first, with `epochs`");
    }
    const v1::Range next = earlier.UnboundedBatch(taken);
    origin.Clear();
    origin.set_steps(taken);
    origin.set_epoch(next.epoch());
    origin.set_samples(next.begin());
  }
  GRADSUM_ASSIGN_OR_RETURN(Plan plan, Create(job, data, origin));
  if (EpochsMayDiffer(data) && job.epochs() > 0 && plan.EpochOfLast(taken) > job.epochs()) {
    return BadInput("the job now has ", Counted(job.epochs(), "epoch"),
                    ", but the run has already reached epoch ", plan.EpochOfLast(taken));
  }
  if (plan.Reaches(taken)) return plan;
  return BadInput("the job now has ", Counted(std::max<int64_t>(plan.last_step_, 0), "step"),
                  ", but the run has already taken ", taken);
}

absl::StatusOr<bool> Plan::Learn(const v1::EpochFacts& facts) {
  if (!EpochsMayDiffer(data_) || origin_.has_known() || facts.epoch() != origin_.epoch()) {
    return false;
  }
  if (facts.size() == 0) {
    return BadInput("the training stream gives no sample in epoch ", facts.epoch() + 1,
                    "; its __iter__ must start over each time that it is called");
  }
  if (BatchesIn(facts.size()) == 0) {
    return BadInput("drop_last leaves no batch: batch_size is ", batch_size_, " and epoch ",
                    facts.epoch() + 1, " has ", Counted(facts.size(), "sample"));
  }
  v1::PlanOrigin origin = origin_;
  *origin.mutable_known() = facts;
  SetOrigin(origin);
  return true;
}

void Plan::ForgetEpoch() {
  v1::PlanOrigin origin = origin_;
  origin.clear_known();
  MoveTo(origin);
}

bool Plan::AdvanceTo(int64_t steps) {
  if (!EpochsMayDiffer(data_) || steps < EndOfOriginsEpoch()) return false;
  v1::PlanOrigin next;
  next.set_steps(steps);
  next.set_epoch(origin_.epoch() + 1);
  SetOrigin(next);
  return true;
}

void Plan::MoveTo(const v1::PlanOrigin& origin) {
  if (EpochsMayDiffer(data_)) SetOrigin(origin);
}

int64_t Plan::BatchesIn(int64_t samples) const {
  return (samples + (drop_last_ ? 0 : batch_size_ - 1)) / batch_size_;
}

// The step that finds a stream's end depends on the layout, so that size is no forecast.
int64_t Plan::ExpectedSize(int64_t epoch) const {
  const auto& sizes = data_.epoch_sizes();
  if (sizes.empty()) return data_.size();
  if (epoch == origin_.epoch() && origin_.has_known()) return epoch_size_;
  return sizes[static_cast<int>(std::clamp<int64_t>(epoch, 0, sizes.size() - 1))];
}

int64_t Plan::steps_per_epoch() const {
  return batch_size_ == 0 ? 0 : BatchesIn(ExpectedSize(origin_.epoch()));
}

int64_t Plan::total_steps() const {
  if (steps_ > 0 || !EpochsMayDiffer(data_)) return last_step_;
  int64_t epoch = origin_.epoch();
  if (ExpectedSize(epoch) == 0) return 0;
  if (epoch >= epochs_) return last_step_;
  int64_t total =
      origin_.steps() + BatchesIn(std::max<int64_t>(ExpectedSize(epoch) - origin_.samples(), 0));
  for (++epoch; epoch < std::min<int64_t>(epochs_, data_.epoch_sizes_size()); ++epoch) {
    total += BatchesIn(ExpectedSize(epoch));
  }
  return total + (epochs_ - epoch) * BatchesIn(ExpectedSize(epoch));
}

int64_t Plan::total_epochs() const {
  return EpochsMayDiffer(data_) ? epochs_ : EpochOfLast(last_step_);
}

int64_t Plan::EpochsDone(int64_t steps) const {
  if (steps >= origin_.steps()) return UnboundedBatch(steps).epoch();
  return std::max<int64_t>(EpochOfLast(origin_.steps()) - 1, 0);
}

bool Plan::IsFull(int64_t step) const { return SizeOf(Batch(step)) == batch_size_; }

int64_t Plan::EpochOfLast(int64_t steps) const {
  const v1::Range next = UnboundedBatch(steps);
  return next.epoch() + (next.begin() > 0 ? 1 : 0);
}

bool Plan::EvaluatesAfter(int64_t steps) const {
  if (EndsAt(steps)) return true;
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
      std::min(steps_per_epoch_ - StepsIntoEpochs(steps) % steps_per_epoch_, last_step_ - steps);
  if (const int64_t every = evaluation_.every_steps(); every > 0) {
    more = std::min(more, every - steps % every);
  }
  return steps + more;
}

v1::Range Plan::Batch(int64_t step) const {
  if (step >= last_step_) return {};
  v1::Range batch = InGroups(UnboundedBatch(step), group_size_);
  if (!EpochsMayDiffer(data_)) return batch;
  if (batch.epoch() != origin_.epoch()) return {};
  batch.set_batch_begin(batch.begin());
  batch.set_batch_end(batch.end());
  if (origin_.has_known()) *batch.mutable_known() = origin_.known();
  return batch;
}

v1::Range Plan::UnboundedBatch(int64_t step) const {
  v1::Range batch;
  batch.set_step(step);
  if (step >= origin_.steps()) {
    const int64_t later_epochs = StepsIntoEpochs(step) / steps_per_epoch_;
    batch.set_epoch(origin_.epoch() + later_epochs);
    batch.set_begin(later_epochs == 0 ? origin_.samples() + (step - origin_.steps()) * batch_size_
                                      : StepsIntoEpochs(step) % steps_per_epoch_ * batch_size_);
  } else if (EpochsMayDiffer(data_)) {
    batch.set_epoch(origin_.epoch());
  }
  batch.set_end(std::min(batch.begin() + batch_size_, epoch_size_));
  return batch;
}

}  // namespace gradsum
