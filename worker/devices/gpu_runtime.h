#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/base/bytes.h"

namespace c10 {
struct Device;
}

namespace gradsum {

class Interconnect;

struct GpuUsage {
  struct Holder {
    // In a container this may be the host's number for the process.
    unsigned pid = 0;
    uint64_t bytes = 0;
  };

  // Empty if the driver won't say.
  std::string name;
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
  // Used by processes. The driver's own memory counts as neither used nor free.
  uint64_t used_bytes = 0;
  // Largest first. A container may hide some or all of the processes.
  std::vector<Holder> holders;
};

// As v1::DeviceMemory defines it.
struct DeviceMemory {
  int64_t used_bytes = 0;
  int64_t total_bytes = 0;
};

// What gradsum needs of a kind of GPU, beyond LibTorch's tensors, streams and events. It lives in a
// library of its own, so that the programs start quickly where there is no GPU. `gpu` is a number
// as in --gpus. Methods that return no Status throw.
class GpuRuntime {
 public:
  // At least 1. Otherwise kNotFound if the driver finds no GPU, kUnavailable if the host may yet
  // become ready, and kFailedPrecondition if the user has to act.
  virtual absl::StatusOr<int> CountGpus() const = 0;
  // Neither of these two methods takes any of the GPU's memory.
  virtual absl::StatusOr<GpuUsage> QueryUsage(int gpu) const = 0;
  virtual c10::Device DeviceOf(int gpu) const = 0;

  // Makes `gpu` the calling thread's current device, and the only one that this process uses.
  virtual void Open(int gpu) const = 0;
  // The current device's memory use.
  virtual DeviceMemory ReadMemory() const = 0;
  // Lets copies to and from `bytes` run beside the host, for as long as the result lives.
  virtual std::shared_ptr<void> Pin(MutableBytes bytes) const = 0;
  // Null if these GPUs can reach each other only through host memory.
  virtual std::unique_ptr<Interconnect> InterconnectFor(const std::vector<int>& gpus) const = 0;

 protected:
  ~GpuRuntime() = default;
};

// The function that a GPU runtime's library exports.
extern "C" const GpuRuntime* GradsumGpuRuntime();

inline constexpr char kCudaRuntimeLibrary[] = "libgradsum_cuda.so";

// The runtime in the library that $GRADSUM_GPU_RUNTIME names, or else CUDA's. Fails with kNotFound
// if the host has no driver, or its driver no GPU. Call it before any use of LibTorch, which asks
// only once whether it has CUDA.
absl::StatusOr<const GpuRuntime*> LoadGpuRuntime();

// As GpuRuntime::CountGpus, but kNotFound means that the host has no NVIDIA card either, or that
// the user has hidden them all. Every other error says what to do.
absl::StatusOr<int> CountVisibleGpus();
// As CountVisibleGpus, on a host whose PCI devices are listed in `pci_devices`.
absl::StatusOr<int> CountGpusGiven(const std::filesystem::path& pci_devices);

absl::StatusOr<GpuUsage> QueryGpuUsage(int gpu);

}  // namespace gradsum
