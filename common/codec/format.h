#pragma once

#include <cstdint>

namespace gradsum {

// How a run of floats is written, always little-endian.
//
// kInt8 is a series of blocks: a bfloat16 scale, then kInt8Block signed bytes, of which those past
// the run's end are 0. A value is its byte times the scale. That product is exact in float32, so
// every processor decodes it alike, with or without a fused multiply-add. A block with a value that
// isn't finite has an infinite scale.
enum class Format : uint8_t { kFloat32, kBfloat16, kInt8 };

inline constexpr int64_t kInt8Block = 128;
inline constexpr int64_t kInt8BlockBytes = 2 + kInt8Block;

// A run that is encoded by itself must begin at a multiple of the block size.
constexpr int64_t BlockSize(Format format) { return format == Format::kInt8 ? kInt8Block : 1; }

// Also the offset of element number `count`, which for kInt8 must be the first of a block.
constexpr int64_t EncodedBytes(Format format, int64_t count) {
  if (format == Format::kInt8) return (count + kInt8Block - 1) / kInt8Block * kInt8BlockBytes;
  return count * (format == Format::kBfloat16 ? 2 : 4);
}

}  // namespace gradsum
