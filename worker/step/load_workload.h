#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "gradsum/v1/job.pb.h"
#include "worker/task/registry.h"
#include "worker/task/workload.h"

namespace gradsum {

// Builds the job's task, in whichever language it is. These functions throw.
std::unique_ptr<Workload> LoadWorkload(const v1::Job& job, const TaskRegistry& tasks,
                                       c10::Device device, int loaders);

// Loads the job's `init`, if it has one. Returns a warning about names that didn't match, or "".
std::string LoadStartingWeights(const v1::Job& job, Workload& workload);

// Loads a file that must have exactly the model's names.
void LoadAllWeights(const std::filesystem::path& path, Workload& workload);

}  // namespace gradsum
