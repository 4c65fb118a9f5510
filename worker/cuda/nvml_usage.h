#pragma once

#include <absl/status/statusor.h>

#include "worker/devices/gpu_runtime.h"

namespace gradsum {

// Asks NVML about the GPU or MIG instance that CUDA calls `gpu`. Makes no CUDA context.
absl::StatusOr<GpuUsage> QueryNvmlUsage(int gpu);

}  // namespace gradsum
