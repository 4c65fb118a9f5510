#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/state.pb.h"

namespace gradsum {

// Each tensor's sum and norm, with one wait for a GPU. An undefined tensor counts as zeros.
v1::Fingerprint FingerprintOf(const std::vector<at::Tensor>& tensors, c10::Device device);

// Adds one entry that stands for all of `parts`.
void AddCombined(const v1::Fingerprint& parts, v1::Fingerprint& fingerprint);

}  // namespace gradsum
