#pragma once

#include <functional>
#include <memory>

#include "worker/devices/device_stream.h"
#include "worker/devices/group_port.h"
#include "worker/task/registry.h"

namespace gradsum {

// Runs one device on the calling thread, until the hub ends the stream. Errors go to the hub.
// `on_port`, for the first device, is called before the hub hears that the setup is done.
void RunDevice(StreamToHub& hub, const TaskRegistry& tasks,
               const std::function<void(std::shared_ptr<GroupPort>)>& on_port = nullptr);

}  // namespace gradsum
