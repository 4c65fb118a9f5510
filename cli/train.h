#pragma once

#include <cstdint>
#include <optional>

#include <absl/status/status.h>

#include "server/server_command.h"
#include "worker/worker_command.h"

namespace gradsum {

struct TrainFlags {
  JobFlags job;
  DeviceFlags devices;
  std::optional<int64_t> workers;
  Credentials::Options security;
};

// Runs the server in this process, and the worker too unless --workers asks for processes.
absl::Status Train(const TrainFlags& flags, const TaskRegistry& tasks);

}  // namespace gradsum
