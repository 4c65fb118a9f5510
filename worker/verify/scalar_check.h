#pragma once

#include <c10/core/Device.h>

#include "gradsum/v1/job.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// A loss given as one number can hide a divisor other than the number of samples. This compares
// each such loss whole and split on a few training samples, in eval mode, and on a difference
// throws an InputError that names the term and shows the Mean to write. It may leave the mode, the
// generators and the buffers changed.
// Returns warnings for the server's log.
std::vector<std::string> CheckScalarLosses(Workload& workload, const v1::Job& job,
                                           c10::Device device);

}  // namespace gradsum
