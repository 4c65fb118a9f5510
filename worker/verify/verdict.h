#pragma once

#include <optional>
#include <string>

#include "worker/verify/comparison.h"

namespace gradsum {

// Such as "as 3 + 5".
std::string DescribeSplit(const Parts& parts);

// The first difference in `comparison` that would make the job's result wrong, with its likely
// cause and a fix. With a group_size, samples may meet within a call.
std::optional<std::string> FindWrongResult(Probe& probe, const Comparison& comparison);

// The same for what would stop a run with an error, but only if it came to such a split.
std::optional<std::string> FindPossibleStop(Probe& probe, const Comparison& comparison);

}  // namespace gradsum
