#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string>

#include "tests/end_to_end/harness/job.h"

namespace gradsum::test {

// The factor on the learning rate after `step` earlier steps, out of `steps`.
inline double ReferenceLrFactor(const Job& job, int64_t step, int64_t steps) {
  const bool halved = job.args.halve_lr_after != kNever && step >= job.args.halve_lr_after;
  const double task_factor = halved ? 0.5 : 1;
  const auto done = static_cast<double>(step);
  const double warmup = NumberIn(job.schedule, "warmup_steps", 0);
  if (done < warmup) return task_factor * (done + 1) / warmup;

  const double progress = (done - warmup) / (static_cast<double>(steps) - warmup);
  const std::string& name = job.schedule.at("name");
  double decay = 1;
  if (name == "linear") decay = 1 - progress;
  if (name == "cosine") decay = (1 + std::cos(std::numbers::pi * progress)) / 2;
  if (name == "poly") decay = std::pow(1 - progress, std::stod(job.schedule.at("power")));
  if (name == "step") {
    const double drops = std::floor((done - warmup) / std::stod(job.schedule.at("step_size")));
    decay = std::pow(std::stod(job.schedule.at("gamma")), drops);
  }
  return task_factor * decay;
}

}  // namespace gradsum::test
