#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <absl/status/status.h>

#include "worker/host/agent_host.h"
#include "worker/task/registry.h"

namespace gradsum {

// What a worker does when an incarnation has ended for it.
struct WorkerSequel {
  // Finds the next incarnation, for devices that can stay loaded. If it gives up, it says why in
  // the ending. Unset where there is never another.
  std::function<std::optional<Attachment>(WorkerEnding&)> reattach;
  std::function<absl::Status(const WorkerEnding&)> conclude;
};

// Runs a worker to its end: the first device on the calling thread, and the agent on another.
// Returns what `conclude` makes of that. If the device or the agent won't stop, another thread
// calls `conclude` instead, and the process exits.
absl::Status RunWorker(const WorkerOptions& options, Attachment attachment,
                       std::unique_ptr<DevicePool> pool, const TaskRegistry& tasks,
                       const WorkerSequel& sequel);

// The whole life of one of a DevicePool's child processes.
void RunDeviceProcess(const TaskRegistry& tasks);

}  // namespace gradsum
