#pragma once

#include <ostream>

#include <absl/status/status.h>
#include <c10/core/Device.h>

#include "gradsum/v1/job.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// VerifySplitting for a job with a group_size. Any devices then make the same calls, so samples may
// meet within one. Each call must only give the same result whatever ran before it.
absl::Status VerifyGroups(Workload& workload, const v1::Job& job, c10::Device device,
                          std::ostream& report);

}  // namespace gradsum
