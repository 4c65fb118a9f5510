#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <absl/types/span.h>

namespace gradsum {

// A flat tensor on memory that it doesn't own, which lies on `device`.
inline at::Tensor WrapFloats(absl::Span<const float> values, c10::Device device = c10::kCPU) {
  // Without a target device ATen would ask CUDA about the pointer, on whichever GPU is current.
  const auto size = static_cast<int64_t>(values.size());
  return at::for_blob(const_cast<float*>(values.data()), size)
      .options(at::TensorOptions(device).dtype(at::kFloat))
      .target_device(device)
      .make_tensor();
}

}  // namespace gradsum
