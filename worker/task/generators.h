#pragma once

#include <cstdint>

#include <c10/core/Device.h>

namespace gradsum {

// Seeds LibTorch's generators for the CPU and for `device`. Unlike at::manual_seed, it works for
// any kind of device.
void SeedGenerators(uint64_t seed, c10::Device device);

}  // namespace gradsum
