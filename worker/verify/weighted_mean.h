#pragma once

#include <string>

#include "worker/verify/probe.h"
#include "worker/verify/rounding.h"

namespace gradsum {

// Whether a loss behaves as one sum over samples divided by another. Such a ratio is unchanged by
// taking each sample twice, lies between its values on two parts, and where it lies tells its value
// with the first part taken twice.
bool IsWeightedMean(Probe& probe, const SampleRequest& batch, const std::string& name,
                    const Tolerance& tolerance);

}  // namespace gradsum
