#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace gradsum::test {

// Each does as its variable in knobs.h says, if that is set. Call them first in main.
void PlantFault();
void LimitMemory();

// `mib` MiB for each row of `samples`, on its device.
at::Tensor Ballast(const at::Tensor& samples, int64_t mib);

}  // namespace gradsum::test
