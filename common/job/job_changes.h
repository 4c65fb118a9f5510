#pragma once

#include <string>
#include <vector>

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// What keeps `now` from resuming a run of `before`, such as "optimizer.lr was 0.1 and is now 0.01".
// The length, `checkpoint`, `deterministic` and the job file's place may change freely.
std::vector<std::string> IncompatibleChanges(const v1::Job& before, const v1::Job& now);

}  // namespace gradsum
