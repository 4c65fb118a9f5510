#pragma once

#include <cstdint>
#include <vector>

namespace gradsum {

inline constexpr int64_t kRgbChannels = 3;

struct Dimensions {
  int64_t height = 0;
  int64_t width = 0;

  bool operator==(const Dimensions&) const = default;
};

struct ImageShape {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 1;

  bool operator==(const ImageShape&) const = default;
};

struct RgbImage {
  static RgbImage Black(Dimensions size) {
    return {.size = size, .pixels = std::vector<uint8_t>(size.height * size.width * kRgbChannels)};
  }

  uint8_t* Row(int64_t y) { return pixels.data() + y * size.width * kRgbChannels; }
  const uint8_t* Row(int64_t y) const { return pixels.data() + y * size.width * kRgbChannels; }

  Dimensions size;
  // [height, width, channel]
  std::vector<uint8_t> pixels;
};

}  // namespace gradsum
