#pragma once

#include <cstdint>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/step.pb.h"

namespace gradsum {

inline int64_t SizeOf(const v1::Range& range) { return range.end() - range.begin(); }

// The most devices that can have a share of `range`.
inline int64_t UnitsOf(const v1::Range& range) {
  return range.groups() > 0 ? range.groups() : SizeOf(range);
}

// `range` as groups of at most `group_size`, unless that is 0.
v1::Range InGroups(v1::Range range, int64_t group_size);

// `range` as groups of exactly `batch_size` and a last one with the rest, as a DataLoader cuts it.
v1::Range InBatches(v1::Range range, int64_t batch_size);

// The first `samples` of the evaluation set, in the batches or groups that must stay whole.
// `whole_batches` and `gathers` are as in v1::Description.
v1::Range EvaluationSet(const v1::Job& job, int64_t samples, bool whole_batches, bool gathers);

// The units [begin, end) of `range`, counted from its start.
v1::Range Slice(const v1::Range& range, int64_t begin, int64_t end);

// One of the `parts` that torch.tensor_split cuts `range` into, or its groups if it has any.
v1::Range ShareOf(const v1::Range& range, int64_t parts, int64_t part);

}  // namespace gradsum
