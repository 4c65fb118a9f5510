#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "tests/gpu/simulator/streams.h"

// The simulated GPUs' memory. It is host memory under addresses that the host can't follow, so code
// that takes a device's pointer for its own crashes, as it would with a real GPU.

namespace gradsum::simulator {

// Allocates on the current device, and fills the memory with NaN. Throws c10::OutOfMemoryError.
c10::Allocator* DeviceAllocator();
// Makes a CPU tensor's memory the device's, as if it had been allocated there.
c10::DataPtr Adopt(c10::Storage host, c10::Device device);
void* HostAddress(const void* on_device);

// From now on, an allocation on any other device throws. On a real GPU it would make a context
// there, which takes memory from that GPU's own process.
void AllowOnly(c10::Device device);

// What this process may allocate on `device`. $SIMULATED_GPU_MIB has one amount for all devices, or
// a list with one for each.
int64_t Capacity(c10::Device device);
int64_t AllocatedBytes(c10::Device device);
// The most that was allocated at once.
int64_t PeakBytes(c10::Device device);
void ResetPeak(c10::Device device);

enum class Access : uint8_t { kRead, kWrite };

// Notes that `work`, which is named `operation`, uses the memory of a strided tensor. Throws if its
// stream has not waited for the last write of that memory or, to write, for the last reads.
void Touch(const at::Tensor& tensor, Access access, const Work& work, std::string_view operation);

// As Tensor::record_stream. Without it, memory must not be freed while a stream other than the one
// that it was allocated on may still be using it.
void RecordStream(const void* on_device, const c10::Stream& stream);

c10::Allocator* PinnedAllocator();
// The host's memory counts as pinned for as long as the result lives.
std::shared_ptr<void> Pin(void* on_host, size_t bytes);
bool IsPinned(const void* on_host);

}  // namespace gradsum::simulator
