#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace gradsum {

// A layer that starts at zero, or at any one value, can give all samples the same loss. This runs
// `body` with noise added to those of `parameters` that are so flat, and then restores them
// exactly.
void WithFlatWeightsNudged(const std::vector<at::Tensor>& parameters,
                           const std::function<void()>& body);

}  // namespace gradsum
