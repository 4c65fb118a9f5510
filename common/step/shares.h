#pragma once

#include <cstdint>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

inline int64_t SizeOf(const v1::Range& range) { return range.end() - range.begin(); }

// The most devices that can have a share of `range`.
inline int64_t UnitsOf(const v1::Range& range) {
  return range.groups() > 0 ? range.groups() : SizeOf(range);
}

// `range` as groups of at most `group_size`, unless that is 0.
v1::Range InGroups(v1::Range range, int64_t group_size);

// Cuts `range`, or its groups if it has any, into `parts` as torch.tensor_split does, and returns
// `count` consecutive ones from `first`, joined. Cutting the result again gives the same parts.
v1::Range ShareOf(const v1::Range& range, int64_t parts, int64_t first, int64_t count = 1);

}  // namespace gradsum
