#pragma once

#include <memory>

#include "worker/collective/collective.h"
#include "worker/devices/device_group.h"

namespace gradsum {

// A group of one or more GPUs. Each bucket is cut into a slice for each GPU, which sums that slice
// and copies it to and from the host, so every GPU's link to the host carries an equal part.
//
// `host_memory` is the same file from NewMemoryFile for all of them. `collective` is null if there
// is only one. `runtime` must outlive the group.
std::shared_ptr<DeviceGroup> MakeGpuGroup(const GroupSpec& spec, const GpuRuntime& runtime,
                                          c10::Device device, UniqueFd host_memory,
                                          std::unique_ptr<Collective> collective);

}  // namespace gradsum
