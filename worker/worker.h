#pragma once

#include <memory>

#include <absl/status/status.h>

#include "worker/hub/hub.h"
#include "worker/task/registry.h"

namespace gradsum {

// Runs a worker to its end: the first device on the calling thread, and the hub on another.
// If the device or a collective then won't stop, the process exits.
absl::Status RunWorker(const HubOptions& options, std::unique_ptr<WorkStream> coordinator,
                       Team& team, const TaskRegistry& tasks);

// The whole life of one of a Team's child processes.
void RunDeviceProcess(const TaskRegistry& tasks);

}  // namespace gradsum
