#pragma once

#include <memory>

#include "gradsum/v1/job.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// Adapts gradsum._workload.Workload. Call this, and the result's methods, without the GIL: each
// holds it only while Python runs. Python's exceptions come out with their tracebacks as text.
std::unique_ptr<Workload> MakePythonWorkload(const v1::Job& job, const c10::Device& device,
                                             int loaders);

}  // namespace gradsum
