#pragma once

#include <ostream>

#include <absl/status/status.h>
#include <c10/core/Device.h>

#include "gradsum/v1/job.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// Runs a few batches whole and split, and writes a report on how each loss and each parameter's
// gradient differ. Fails if one does, or could not be judged. Throws if the task fails on a whole
// batch.
absl::Status VerifySplitting(Workload& workload, const v1::Job& job, c10::Device device,
                             std::ostream& report);

}  // namespace gradsum
