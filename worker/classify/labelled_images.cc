#include "worker/classify/labelled_images.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <xxhash.h>

namespace gradsum {

PixelStatistics MeasurePixels(const LabelledImages& images) {
  std::array<int64_t, 256> histogram{};
  for (const uint8_t pixel : images.pixels) ++histogram[pixel];

  // Integer sums are exact, so every host normalises with the same numbers.
  int64_t sum = 0;
  int64_t sum_of_squares = 0;
  for (int64_t value = 0; value < 256; ++value) {
    sum += histogram[value] * value;
    sum_of_squares += histogram[value] * value * value;
  }
  const auto count = static_cast<double>(images.pixels.size());
  const double mean = static_cast<double>(sum) / count;
  const double variance = static_cast<double>(sum_of_squares) / count - mean * mean;
  return {.mean = mean, .deviation = variance > 0 ? std::sqrt(variance) : 1};
}

int64_t ClassCount(const LabelledImages& images) { return std::ranges::max(images.labels) + 1; }

uint64_t HashContents(const LabelledImages& images) {
  uint64_t hash = XXH3_64bits(&images.shape, sizeof images.shape);
  hash = XXH3_64bits_withSeed(images.pixels.data(), images.pixels.size(), hash);
  return XXH3_64bits_withSeed(images.labels.data(), images.labels.size(), hash);
}

}  // namespace gradsum
