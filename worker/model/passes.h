#pragma once

#include <cstdint>
#include <vector>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

// The calls of step that a share takes: one for each of its groups, or else of up to `most`
// samples.
std::vector<v1::Range> PassesOver(const v1::Range& share, int64_t most = 0);

}  // namespace gradsum
