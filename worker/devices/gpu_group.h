#pragma once

#include <memory>

#include "worker/collective/collective.h"
#include "worker/devices/device_group.h"
#include "worker/devices/gpu_runtime.h"

namespace gradsum {

// A worker's GPUs. Gradients are summed onto the first, encoded there, and copied to pinned memory;
// weights or sums come back that way. Collectives and the copies in each direction have a stream
// each, so all three run beside backward. `collective` is null if the worker has one GPU.
std::shared_ptr<DeviceGroup> MakeGpuGroup(const GroupSpec& spec, const GpuRuntime& runtime,
                                          c10::Device device,
                                          std::unique_ptr<Collective> collective);

}  // namespace gradsum
