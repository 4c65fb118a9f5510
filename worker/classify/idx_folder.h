#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "worker/classify/rgb_image.h"

namespace gradsum {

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

struct IdxFolder {
  LabelledImages train;
  // Has the training set's image shape, and no label beyond its classes.
  std::optional<LabelledImages> eval;
};

// Reads a data set laid out like MNIST; docs/classify.md lists the file names. Throws an InputError
// that names the file and the cause.
IdxFolder ReadIdxFolder(const std::filesystem::path& folder);

}  // namespace gradsum
