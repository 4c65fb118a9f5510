#pragma once

#include <cstdint>

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The dataset index at `position` of an epoch (from 0). A function of its arguments alone, in
// constant memory, so every device finds its own samples whatever the size of the dataset.
int64_t SampleAt(const v1::Job& job, int64_t dataset_size, int64_t epoch, int64_t position);

}  // namespace gradsum
