#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <absl/types/span.h>

namespace gradsum {

// A flat tensor on memory that it doesn't own, which lies on `device`.
inline at::Tensor WrapFloats(absl::Span<const float> values, c10::Device device = c10::kCPU) {
  return at::from_blob(const_cast<float*>(values.data()), {static_cast<int64_t>(values.size())},
                       at::TensorOptions(device).dtype(at::kFloat));
}

}  // namespace gradsum
