#pragma once

#include <cstddef>

#include <absl/types/span.h>

namespace gradsum {

using Bytes = absl::Span<const std::byte>;
using MutableBytes = absl::Span<std::byte>;

inline Bytes BytesOf(absl::Span<const float> values) {
  return {reinterpret_cast<const std::byte*>(values.data()), values.size() * sizeof(float)};
}

inline MutableBytes MutableBytesOf(absl::Span<float> values) {
  return {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(float)};
}

}  // namespace gradsum
