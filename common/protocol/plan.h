#pragma once

#include <algorithm>
#include <cstdint>

#include <absl/status/statusor.h>

#include "gradsum/v1/checkpoint.pb.h"
#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Which batch each step trains on. Devices, workers and shards play no part in it.
class Plan {
 public:
  static absl::StatusOr<Plan> Create(const v1::Job& job, int64_t dataset_size,
                                     const v1::PlanOrigin& origin = {});
  // The plan that the checkpoint was written under.
  static absl::StatusOr<Plan> Of(const v1::Checkpoint& checkpoint);
  // Goes on with the sample that follows the checkpoint, also if batches now have another size.
  static absl::StatusOr<Plan> Resume(const v1::Job& job, int64_t dataset_size,
                                     const v1::Checkpoint& checkpoint);

  const v1::PlanOrigin& origin() const { return origin_; }
  const v1::Evaluation& evaluation() const { return evaluation_; }
  int64_t total_steps() const { return total_steps_; }
  int64_t total_epochs() const { return EpochOfLast(total_steps_); }

  // The batch of the step that follows `step` earlier ones. Empty past the last step. Before the
  // origin it stands for a batch of the full size.
  v1::Range Batch(int64_t step) const;

  int64_t steps_per_epoch() const { return steps_per_epoch_; }
  int64_t EpochsDone(int64_t steps) const { return UnboundedBatch(steps).epoch(); }
  bool IsFull(int64_t step) const;

  // The epoch, from 1, that the last of that many steps is in.
  int64_t EpochOfLast(int64_t steps) const;

  // As the job's `evaluation` says, or else after each epoch. Always true at the end.
  bool EvaluatesAfter(int64_t steps) const;

  // The first number of steps beyond `steps` that ends an epoch or the job, or is followed by an
  // evaluation. All earlier batches must be done before a later one starts.
  int64_t NextBarrier(int64_t steps) const;

 private:
  // As if the origin's epoch had been trained in this plan's batches from its start.
  int64_t StepsIntoEpochs(int64_t steps) const { return steps - origin_.steps() + steps_passed_; }
  v1::Range UnboundedBatch(int64_t step) const;

  v1::PlanOrigin origin_;
  // How many fewer steps the origin's epoch has than a whole one.
  int64_t steps_passed_ = 0;
  int64_t dataset_size_ = 0;
  int64_t batch_size_ = 0;
  int64_t group_size_ = 0;
  int64_t steps_per_epoch_ = 1;
  int64_t total_steps_ = 0;
  v1::Evaluation evaluation_;
};

}  // namespace gradsum
