#pragma once

#include <c10/core/Device.h>

#include "gradsum/v1/job.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// A loss given as one number can hide a divisor other than the number of samples. This compares
// each such loss whole and split on a few training samples. On a difference it throws an InputError
// that names the term and shows the Mean to write, and it returns a warning for each term that it
// could not judge. With a group_size it only warns, of the hidden divisors that it finds.
// It keeps to `pass_size` samples at a time, unless that is 0 or 1. It may leave the mode, the
// generators and the buffers changed.
std::vector<std::string> CheckScalarLosses(Workload& workload, const v1::Job& job,
                                           c10::Device device, int64_t pass_size);

}  // namespace gradsum
