#pragma once

#include <algorithm>
#include <cstdint>

#include <absl/status/statusor.h>

#include "gradsum/v1/checkpoint.pb.h"
#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Whether only the devices can tell each epoch's size, as for a stream or the task's sample_order.
inline bool EpochsMayDiffer(const v1::DatasetSpec& data) {
  return data.is_stream() || !data.epoch_sizes().empty();
}

// Which batch each step trains on. Devices, workers and shards play no part in it.
//
// Where epochs may differ, the plan covers one epoch at a time, and takes that to be endless until
// it is told its size.
class Plan {
 public:
  static absl::StatusOr<Plan> Create(const v1::Job& job, const v1::DatasetSpec& data,
                                     const v1::PlanOrigin& origin = {});
  // The plan that the checkpoint was written under.
  static absl::StatusOr<Plan> Of(const v1::Checkpoint& checkpoint);
  // Goes on with the sample that follows the checkpoint, also if batches now have another size.
  static absl::StatusOr<Plan> Resume(const v1::Job& job, const v1::DatasetSpec& data,
                                     const v1::Checkpoint& checkpoint);

  const v1::PlanOrigin& origin() const { return origin_; }
  const v1::Evaluation& evaluation() const { return evaluation_; }
  bool EndsAt(int64_t steps) const { return steps == last_step_; }
  bool Reaches(int64_t steps) const { return steps <= last_step_; }

  // Where epochs may differ, these three are forecasts, or 0 if there is none.
  int64_t total_steps() const;
  int64_t total_epochs() const;
  int64_t steps_per_epoch() const;

  // The batch of the step that follows `step` earlier ones. Empty past the last step, and past the
  // plan's one epoch. Before the origin it stands for a batch of the full size.
  v1::Range Batch(int64_t step) const;

  int64_t EpochsDone(int64_t steps) const;
  bool IsFull(int64_t step) const;

  // The epoch, from 1, that the last of that many steps is in.
  int64_t EpochOfLast(int64_t steps) const;

  // As the job's `evaluation` says, or else after each epoch. Always true at the end.
  bool EvaluatesAfter(int64_t steps) const;

  // The first number of steps beyond `steps` that ends an epoch or the job, or is followed by an
  // evaluation. All earlier batches must be done before a later one starts.
  int64_t NextBarrier(int64_t steps) const;

  // The rest does nothing unless epochs may differ.
  //
  // Returns whether the facts are news. Fails if the epoch has no batch.
  absl::StatusOr<bool> Learn(const v1::EpochFacts& facts);
  void ForgetEpoch();
  // Moves on to the next epoch if that many steps end this one, and says whether it did.
  bool AdvanceTo(int64_t steps);
  void MoveTo(const v1::PlanOrigin& origin);

 private:
  void SetOrigin(const v1::PlanOrigin& origin);
  int64_t BatchesIn(int64_t samples) const;
  // 0 if there is no forecast.
  int64_t ExpectedSize(int64_t epoch) const;
  // As if the origin's epoch had been trained in this plan's batches from its start.
  int64_t StepsIntoEpochs(int64_t steps) const { return steps - origin_.steps() + steps_passed_; }
  int64_t EndOfOriginsEpoch() const { return steps_per_epoch_ - StepsIntoEpochs(0); }
  v1::Range UnboundedBatch(int64_t step) const;

  v1::DatasetSpec data_;
  int64_t batch_size_ = 0;
  int64_t group_size_ = 0;
  bool drop_last_ = false;
  // The job has one of these two.
  int64_t steps_ = 0;
  int64_t epochs_ = 0;
  v1::Evaluation evaluation_;

  // SetOrigin sets the rest together.
  v1::PlanOrigin origin_;
  int64_t epoch_size_ = 0;
  int64_t steps_per_epoch_ = 1;
  // How many fewer steps the origin's epoch has than a whole one.
  int64_t steps_passed_ = 0;
  int64_t last_step_ = 0;
};

}  // namespace gradsum
