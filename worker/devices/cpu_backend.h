#pragma once

#include <memory>

#include "worker/devices/device_group.h"

namespace gradsum {

// CPU devices, which share one block of memory: the staged weights, then a gradient each. The
// messages that tell the agent of a bucket are all the synchronization that it needs.
std::unique_ptr<Backend> MakeCpuBackend();

}  // namespace gradsum
