#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <absl/types/span.h>

#include "common/base/bytes.h"

namespace gradsum {

// A flat tensor on memory that it doesn't own, which lies on `device`.
inline at::Tensor Wrap(const void* data, size_t count, at::ScalarType type, c10::Device device) {
  // Without a target device ATen would ask CUDA about the pointer, on whichever GPU is current.
  const auto size = static_cast<int64_t>(count);
  return at::for_blob(const_cast<void*>(data), size)
      .options(at::TensorOptions(device).dtype(type))
      .target_device(device)
      .make_tensor();
}

inline at::Tensor WrapFloats(absl::Span<const float> values, c10::Device device = c10::kCPU) {
  return Wrap(values.data(), values.size(), at::kFloat, device);
}

inline at::Tensor WrapBytes(Bytes bytes, c10::Device device = c10::kCPU) {
  return Wrap(bytes.data(), bytes.size(), at::kByte, device);
}

// The memory of a dense tensor.
inline MutableBytes MemoryOf(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace gradsum
