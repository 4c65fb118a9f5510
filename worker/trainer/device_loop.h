#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "worker/devices/device_stream.h"
#include "worker/devices/staging_area.h"
#include "worker/task/registry.h"
#include "worker/trainer/batch_collective.h"

namespace gradsum {

// What the first device has of the agent, whose process it shares. Unset for the other devices.
struct AgentAccess {
  // It is called before the agent hears that the setup is done.
  std::function<void(std::shared_ptr<StagingArea>)> on_staging;
  ExchangeWithWorkers workers;
  std::optional<DeviceBarrier> barrier;
};

// Runs one device on the calling thread, until the agent ends the stream. Errors go to the agent.
void RunDevice(StreamToAgent& agent, const TaskRegistry& tasks, const AgentAccess& access = {});

}  // namespace gradsum
