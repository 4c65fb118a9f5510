#pragma once

#include <memory>

#include "worker/devices/device_group.h"

namespace gradsum {

// A worker's GPUs. Gradients are reduced to the first with NCCL, encoded there, and copied to
// pinned memory; weights take the same way back. Collectives and the copies in each direction have
// a stream each, so all three run beside backward.
std::shared_ptr<DeviceGroup> MakeCudaGroup(const GroupSpec& spec, c10::DeviceIndex gpu);

}  // namespace gradsum
