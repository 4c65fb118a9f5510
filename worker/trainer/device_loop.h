#pragma once

#include <functional>
#include <memory>

#include "worker/devices/device_stream.h"
#include "worker/devices/staging_area.h"
#include "worker/task/registry.h"

namespace gradsum {

// Runs one device on the calling thread, until the agent ends the stream. Errors go to the agent.
// `on_staging`, for the first device, is called before the agent hears that the setup is done.
void RunDevice(StreamToAgent& agent, const TaskRegistry& tasks,
               const std::function<void(std::shared_ptr<StagingArea>)>& on_staging = nullptr);

}  // namespace gradsum
