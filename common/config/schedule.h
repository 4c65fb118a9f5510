#pragma once

#include <cstdint>

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The factor on every group's learning rate for the step that follows `step` earlier ones.
double ScheduleFactor(const v1::Schedule& schedule, int64_t step, int64_t total_steps);

// Whether the factor depends on `total_steps`.
inline bool NeedsTotalSteps(const v1::Schedule& schedule) {
  return schedule.decay() == v1::DECAY_LINEAR || schedule.decay() == v1::DECAY_COSINE ||
         schedule.decay() == v1::DECAY_POLY;
}

}  // namespace gradsum
