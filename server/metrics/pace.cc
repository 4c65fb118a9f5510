#include "server/metrics/pace.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace gradsum {
namespace {

constexpr double kFadeSeconds = 5;

}  // namespace

void Pace::AddUntimedStep(int64_t samples) {
  ++untimed_steps_;
  untimed_samples_ += samples;
}

void Pace::AddStep(int64_t samples, absl::Time now) {
  AddUntimedStep(samples);
  const double seconds = absl::ToDoubleSeconds(Lap(now));
  // The first step pays for warming up, so it is forgotten as soon as there is another.
  const double kept = ++steps_seen_ == 2 ? 0 : std::exp(-seconds / kFadeSeconds);
  steps_ = kept * steps_ + static_cast<double>(std::exchange(untimed_steps_, 0));
  samples_ = kept * samples_ + static_cast<double>(std::exchange(untimed_samples_, 0));
  seconds_ = kept * seconds_ + seconds;
}

void Pace::AddEvaluation(absl::Time now) { evaluation_time_ = Lap(now); }

std::optional<double> Pace::SamplesPerSecond() const {
  if (seconds_ == 0) return std::nullopt;
  return samples_ / seconds_;
}

std::optional<absl::Duration> Pace::TimeFor(int64_t steps, int64_t evaluations) const {
  if (seconds_ == 0) return std::nullopt;
  return absl::Seconds(seconds_ / steps_ * static_cast<double>(steps)) +
         evaluation_time_ * evaluations;
}

absl::Duration Pace::Lap(absl::Time now) {
  // The wall clock can be set back.
  return std::max(now - std::exchange(previous_, now), absl::ZeroDuration());
}

}  // namespace gradsum
