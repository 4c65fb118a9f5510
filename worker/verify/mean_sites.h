#pragma once

#include <map>
#include <string>

#include "worker/verify/probe.h"

namespace gradsum {

// Finds out which of the places in `seen`, where a step on `samples` called mean losses, do so once
// for each sample, and tells the runner. Returns whether it found a new such place. Throws.
bool LearnMeanSites(Probe& probe, const SampleRequest& samples,
                    const std::map<std::string, int>& seen);

}  // namespace gradsum
