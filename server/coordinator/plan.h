#pragma once

#include <algorithm>
#include <cstdint>

#include <absl/status/statusor.h>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Which batch each step trains on. Devices, workers and shards play no part in it.
class Plan {
 public:
  static absl::StatusOr<Plan> Create(const v1::Job& job, int64_t dataset_size);

  int64_t total_steps() const { return total_steps_; }
  int64_t total_epochs() const { return (total_steps_ - 1) / steps_per_epoch_ + 1; }

  // The batch of the step that follows `step` earlier ones. Empty past the last step.
  v1::Range Batch(int64_t step) const;

  bool IsFull(int64_t step) const;

  // True after each epoch and at the end.
  bool EvaluatesAfter(int64_t steps) const {
    return steps % steps_per_epoch_ == 0 || steps == total_steps_;
  }

  // The first such number of steps beyond `steps`.
  int64_t EndOfEpoch(int64_t steps) const {
    return steps + std::min(steps_per_epoch_ - steps % steps_per_epoch_, total_steps_ - steps);
  }

 private:
  int64_t dataset_size_ = 0;
  int64_t batch_size_ = 0;
  int64_t group_size_ = 0;
  int64_t steps_per_epoch_ = 1;
  int64_t total_steps_ = 0;
};

}  // namespace gradsum
