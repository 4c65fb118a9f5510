#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "worker/worker_command.h"

// The commands that run a job's task on one device, with no server.

namespace gradsum {

struct OneDeviceFlags {
  std::optional<std::string> job;
  std::vector<std::string> overrides;
  DeviceFlags devices;
};

// Reports on standard output, and fails if splitting a batch changes the result, or if that could
// not be judged.
absl::Status Verify(const OneDeviceFlags& flags, const TaskRegistry& tasks);

// Prints the evaluation's record on standard output.
absl::Status EvaluateWeights(const OneDeviceFlags& flags, const TaskRegistry& tasks,
                             const std::filesystem::path& weights);

}  // namespace gradsum
