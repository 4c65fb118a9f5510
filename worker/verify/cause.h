#pragma once

#include <string>

#include "worker/verify/probe.h"
#include "worker/verify/rounding.h"

// Each returns "Likely cause: ...\nFix: ...", found by further experiments with the step.

namespace gradsum {

// For a loss whose value over these parts is not that of their samples together.
std::string ExplainLoss(Probe& probe, const Parts& parts, const std::string& name,
                        const Tolerance& tolerance);

// For gradients that differ although every loss agrees.
std::string ExplainGradient(Probe& probe, const Parts& parts, const Tolerance& tolerance);

// For a step that runs on a whole batch but fails on `failed_size` of its samples.
std::string ExplainFailure(Probe& probe, const SampleRequest& batch, int64_t failed_size);

// For an error from Probe::CheckAnnouncedCounts. It needs no experiment, and gives the error
// instead of a cause.
std::string ExplainWrongCounts(const absl::Status& error);

}  // namespace gradsum
