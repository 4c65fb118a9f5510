#pragma once

#include <cstdint>
#include <vector>

#include "worker/model/task_runner.h"

// Choosing samples to try, and cutting them into the calls of a split.

namespace gradsum {

using Parts = std::vector<SampleRequest>;

inline int64_t SizeOf(const SampleRequest& samples) { return std::ssize(samples.indices); }

// Up to `count` batches from across the first epoch or the evaluation set, each thinned to at most
// `size` samples.
std::vector<SampleRequest> PickBatches(const TaskRunner& runner, Split split, int64_t count,
                                       int64_t size);

// The samples at the positions [begin, end), as far as there are any.
SampleRequest SamplesAt(const TaskRunner& runner, Split split, int64_t begin, int64_t end);

SampleRequest Slice(const SampleRequest& samples, int64_t begin, int64_t end);
SampleRequest Join(const Parts& parts);
SampleRequest Without(const SampleRequest& samples, const SampleRequest& left_out);

// Consecutive parts, sized as by torch.tensor_split.
Parts CutEvenly(const SampleRequest& samples, int64_t parts);

// About a third, and the rest.
Parts CutUnevenly(const SampleRequest& samples);

}  // namespace gradsum
