#pragma once

#include <cstdint>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

inline int64_t SizeOf(const v1::Range& range) { return range.end() - range.begin(); }

// Cuts `range` into `parts` as torch.tensor_split does, and returns `count` consecutive ones from
// `first`, joined. Cutting the result into `count` gives those same parts again.
v1::Range ShareOf(const v1::Range& range, int parts, int first, int count = 1);

}  // namespace gradsum
