#pragma once

#include <memory>

#include <absl/status/statusor.h>

namespace gradsum {

class Backend;

// What libgradsum_cuda.so offers. The CUDA code is a library of its own so that the same programs
// start quickly, and stay small, where there is no GPU or driver.
struct GpuRuntime {
  // At least 1, or CUDA's reason why there are none.
  absl::StatusOr<int> (*visible_gpus)();
  std::unique_ptr<Backend> (*open)(int gpu);
};

inline constexpr char kGpuLibrary[] = "libgradsum_cuda.so";
inline constexpr char kGpuRuntimeSymbol[] = "kGradsumGpuRuntime";

// Fails with the reason why this host or build can't use GPUs. Call it before any use of LibTorch,
// which asks only once whether it has CUDA.
absl::StatusOr<const GpuRuntime*> LoadGpuRuntime();

}  // namespace gradsum
