#pragma once

#include <optional>
#include <string>

#include "worker/verify/comparison.h"

namespace gradsum {

// The first difference in `comparison` that would make the job's result wrong, with its likely
// cause and a fix. With a group_size, samples may meet within a call.
std::optional<std::string> FindWrongResult(Probe& probe, const Comparison& comparison);

// As FindWrongResult, for a fault that would stop a run with an error if it came to such a split.
std::optional<std::string> FindPossibleStop(Probe& probe, const Comparison& comparison);

}  // namespace gradsum
