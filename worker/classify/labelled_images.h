#pragma once

#include <cstdint>
#include <vector>

namespace gradsum {

struct ImageShape {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 1;

  bool operator==(const ImageShape&) const = default;
};

// One split, in memory. Never empty.
struct LabelledImages {
  ImageShape shape;
  // [image, height, width, channel]
  std::vector<uint8_t> pixels;
  std::vector<uint8_t> labels;
};

// Over all pixels and channels, on the scale of 0 to 255.
struct PixelStatistics {
  double mean = 0;
  // 1 if all pixels are equal, so that dividing by it is safe.
  double deviation = 1;
};

PixelStatistics MeasurePixels(const LabelledImages& images);

// Classes are numbered from 0 to the highest label.
int64_t ClassCount(const LabelledImages& images);

uint64_t HashContents(const LabelledImages& images);

}  // namespace gradsum
