#pragma once

#include <memory>

#include "gradsum/v1/job.pb.h"
#include "worker/task/registry.h"
#include "worker/task/workload.h"

namespace gradsum {

// Builds a C++ task, with its data and its model. Throws.
std::unique_ptr<Workload> MakeNativeWorkload(const v1::Job& job,
                                             const TaskRegistry::Factory& factory,
                                             c10::Device device, int loaders);

}  // namespace gradsum
