#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace gradsum {

// As at::_foreach_copy_ without gradients, but faster for large tensors on the CPU.
void CopyEach(const std::vector<at::Tensor>& targets, const std::vector<at::Tensor>& sources);

}  // namespace gradsum
