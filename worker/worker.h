#pragma once

#include <functional>
#include <memory>

#include <absl/status/status.h>

#include "worker/hub/hub.h"
#include "worker/task/registry.h"

namespace gradsum {

struct WorkerEnding {
  Parting parting;
  bool has_trained = false;
  bool got_nowhere = false;
};

// Runs a worker to its end: the first device on the calling thread, and the hub on another. Returns
// what `conclude` makes of that. If the device or the hub won't stop, another thread calls
// `conclude` instead, and the process exits.
absl::Status RunWorker(const HubOptions& options, std::unique_ptr<WorkStream> coordinator,
                       std::unique_ptr<Team> team, const TaskRegistry& tasks,
                       const std::function<absl::Status(const WorkerEnding&)>& conclude);

// The whole life of one of a Team's child processes.
void RunDeviceProcess(const TaskRegistry& tasks);

}  // namespace gradsum
