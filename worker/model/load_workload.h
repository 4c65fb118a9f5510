#pragma once

#include <memory>

#include "gradsum/v1/job.pb.h"
#include "worker/task/registry.h"
#include "worker/task/workload.h"

namespace gradsum {

// Builds the job's task, in whichever language it is. Throws.
std::unique_ptr<Workload> LoadWorkload(const v1::Job& job, const TaskRegistry& tasks,
                                       c10::Device device, int loaders);

}  // namespace gradsum
