#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "worker/verify/comparison.h"
#include "worker/verify/probe.h"

namespace gradsum {

// What trying a scalar loss showed. Over several sets of samples, the one listed last holds.
enum class Finding : uint8_t {
  kFailsApart,
  kNotFinite,
  kZero,
  // The same for every sample, as is a penalty on the weights.
  kConstant,
  // The samples' values are so close that any mean of them is the same, to rounding.
  kAlike,
  kAgrees,
  kRandom,
  kDiffers,
};

using Findings = std::map<std::string, Finding>;

// Gets a loss that differs, while the probe can still show it. The tolerance covers its noise.
using OnDifference = std::function<void(const Difference&, const Tolerance&)>;

// Runs each set of samples together and apart, in the mode that the model is in, and judges the
// scalar losses other than `left_out`. The probe must be calibrated.
Findings TryScalarLosses(Probe& probe, const std::vector<SampleRequest>& sets,
                         const NameSet& left_out, const OnDifference& on_difference);

}  // namespace gradsum
