#pragma once

#include <cstdint>
#include <optional>

#include <absl/time/time.h>

namespace gradsum {

// How fast a job has gone over the last few seconds, in constant memory.
class Pace {
 public:
  explicit Pace(absl::Time start) : previous_(start) {}

  // Each is called as the work ends.
  void AddStep(int64_t samples, absl::Time now);
  // A step whose time is counted in the next AddStep.
  void AddUntimedStep(int64_t samples);
  void AddEvaluation(absl::Time now);

  // Both are empty until a step has taken any time. The rate leaves evaluations out.
  std::optional<double> SamplesPerSecond() const;
  std::optional<absl::Duration> TimeFor(int64_t steps, int64_t evaluations) const;

 private:
  absl::Duration Lap(absl::Time now);

  absl::Time previous_;
  absl::Duration evaluation_time_;
  int64_t steps_seen_ = 0;
  // Sums in which a step's weight fades with its age.
  double steps_ = 0;
  double samples_ = 0;
  double seconds_ = 0;
  int64_t untimed_steps_ = 0;
  int64_t untimed_samples_ = 0;
};

}  // namespace gradsum
