#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/devices/device_choice.h"
#include "worker/devices/gpu_runtime.h"

namespace gradsum {

struct UsableDevices {
  Devices devices;
  // A warning for each GPU that was left out, for the server's log. The worker has logged them.
  std::vector<std::string> warnings;
};

// Logs each GPU's free memory and who holds the rest, and leaves out the full GPUs. Fails
// if all are full. CPU devices, and GPUs that `query` can't describe, stay.
absl::StatusOr<UsableDevices> LeaveOutFullGpus(const Devices& devices,
                                               absl::StatusOr<GpuUsage> (*query)(int gpu));

}  // namespace gradsum
