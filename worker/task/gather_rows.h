#pragma once

#include <ATen/core/Tensor.h>

namespace gradsum {

// As at::embedding, for `places` that are int64, in range and on the device of `rows`. On a CPU its
// backward is faster, since LibTorch's calls a kernel for each place.
at::Tensor GatherRows(const at::Tensor& rows, const at::Tensor& places);

}  // namespace gradsum
