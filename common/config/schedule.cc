#include "common/config/schedule.h"

#include <cmath>
#include <numbers>

namespace gradsum {

double ScheduleFactor(const v1::Schedule& schedule, int64_t step, int64_t total_steps) {
  const int64_t warmup = schedule.warmup_steps();
  if (step < warmup) return static_cast<double>(step + 1) / static_cast<double>(warmup);

  const int64_t done = step - warmup;
  const int64_t length = total_steps - warmup;
  const double progress =
      done < length ? static_cast<double>(done) / static_cast<double>(length) : 1;
  switch (schedule.decay()) {
    case v1::DECAY_LINEAR:
      return std::lerp(schedule.end_factor(), 1.0, 1 - progress);
    case v1::DECAY_COSINE:
      return std::lerp(schedule.end_factor(), 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
    case v1::DECAY_POLY:
      return std::lerp(schedule.end_factor(), 1.0, std::pow(1 - progress, schedule.power()));
    case v1::DECAY_STEP: {
      const int64_t drops = done / schedule.step_size();
      return std::pow(schedule.gamma(), drops);
    }
    default:
      return 1;
  }
}

}  // namespace gradsum
