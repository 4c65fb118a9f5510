#pragma once

#include <filesystem>
#include <string>

#include "gradsum/v1/job.pb.h"
#include "worker/task/workload.h"

// These functions throw.

namespace gradsum {

// Loads the job's `init`, if it has one and doesn't resume. Each of the model's tensors must be in
// the file or in `skip`. Returns a warning about names that only the file has, or "".
std::string LoadStartingWeights(const v1::Job& job, Workload& workload);

// Covers every shard. Empty if the job has no `init`, or a file is gone.
std::string StartingWeightsChecksum(const v1::Job& job);

// Loads a file that must have exactly the model's names, perhaps under one prefix. A model from the
// hub may have more names, as from_pretrained allows.
void LoadAllWeights(const std::filesystem::path& path, Workload& workload);

}  // namespace gradsum
