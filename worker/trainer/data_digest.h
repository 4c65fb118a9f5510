#pragma once

#include "gradsum/v1/model.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// The size of one of the task's data sets, with its fingerprint or else a digest of a few samples.
// Throws.
v1::DatasetSpec DescribeData(Workload& workload, Split split);

}  // namespace gradsum
