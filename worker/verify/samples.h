#pragma once

#include <cstdint>
#include <vector>

#include "gradsum/v1/job.pb.h"
#include "worker/task/workload.h"

// Choosing samples to try, and cutting them into the calls of a split.

namespace gradsum {

using Parts = std::vector<SampleRequest>;

inline int64_t SizeOf(const SampleRequest& samples) { return std::ssize(samples.indices); }

// Up to `count` batches from across the first epoch, each thinned to at most `size` samples.
std::vector<SampleRequest> PickBatches(const v1::Job& job, int64_t dataset_size, int64_t count,
                                       int64_t size);

SampleRequest Slice(const SampleRequest& samples, int64_t begin, int64_t end);
SampleRequest Join(const Parts& parts);

// Consecutive parts, sized as by torch.tensor_split.
Parts CutEvenly(const SampleRequest& samples, int64_t parts);

// About a third, and the rest.
Parts CutUnevenly(const SampleRequest& samples);

}  // namespace gradsum
