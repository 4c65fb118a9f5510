#include "worker/classify/idx_folder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <system_error>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <xxhash.h>

#include "worker/classify/idx_file.h"
#include "worker/classify/refuse_file.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

struct SplitFiles {
  fs::path images;
  fs::path labels;
};

// A dangling link or a forbidden path counts, so that reading it reports the real cause.
bool IsThere(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type() != fs::file_type::not_found &&
         !fs::is_directory(path, ignored);
}

std::optional<fs::path> FindFile(const fs::path& folder, const std::string& stem,
                                 const char* format) {
  for (const char* separator : {"-", "."}) {
    for (const char* extension : {"", ".gz"}) {
      fs::path path = folder / absl::StrCat(stem, separator, format, extension);
      if (IsThere(path)) return path;
    }
  }
  return std::nullopt;
}

[[noreturn]] void RefuseHalfPair(const fs::path& missing, const fs::path& found) {
  Refuse(missing, "missing, with or without .gz, though ", found.filename().string(), " is there");
}

std::optional<SplitFiles> FindSplit(const fs::path& folder, const std::string& split) {
  const std::optional<fs::path> images = FindFile(folder, split + "-images", "idx3-ubyte");
  const std::optional<fs::path> labels = FindFile(folder, split + "-labels", "idx1-ubyte");
  if (images && labels) return SplitFiles{.images = *images, .labels = *labels};
  if (images) RefuseHalfPair(folder / (split + "-labels-idx1-ubyte"), *images);
  if (labels) RefuseHalfPair(folder / (split + "-images-idx3-ubyte"), *labels);
  return std::nullopt;
}

[[noreturn]] void RefuseShape(const fs::path& path, const IdxArray& array, const char* expected,
                              bool looks_swapped) {
  Refuse(path, "expected ", expected, ", but its size is ", absl::StrJoin(array.shape, " x "),
         looks_swapped ? "; are the image and label files swapped?" : "");
}

bool HoldsImages(const IdxArray& array) {
  return array.shape.size() == 3 || array.shape.size() == 4;
}
bool HoldsLabels(const IdxArray& array) { return array.shape.size() == 1; }

LabelledImages ReadSplit(const SplitFiles& files) {
  IdxArray images = ReadIdxFile(files.images);
  if (!HoldsImages(images)) {
    RefuseShape(files.images, images, "images (count x height x width, then any channels)",
                HoldsLabels(images));
  }
  IdxArray labels = ReadIdxFile(files.labels);
  if (!HoldsLabels(labels)) {
    RefuseShape(files.labels, labels, "one label per image", HoldsImages(labels));
  }
  if (labels.shape[0] != images.shape[0]) {
    Refuse(files.labels, "holds ", labels.shape[0], " labels, but ", files.images.string(),
           " holds ", images.shape[0], " images");
  }
  return {.shape = {.height = images.shape[1],
                    .width = images.shape[2],
                    .channels = images.shape.size() == 4 ? images.shape[3] : 1},
          .pixels = std::move(images.values),
          .labels = std::move(labels.values)};
}

std::string Describe(const ImageShape& shape) {
  return absl::StrCat(shape.height, " x ", shape.width, " x ", shape.channels);
}

LabelledImages ReadEvalSplit(const SplitFiles& files, const LabelledImages& train) {
  LabelledImages eval = ReadSplit(files);
  if (eval.shape != train.shape) {
    Refuse(files.images, "its images are ", Describe(eval.shape), ", but the training images are ",
           Describe(train.shape));
  }
  const int64_t classes = ClassCount(train);
  const auto stray = std::ranges::find_if(eval.labels, [&](int label) { return label >= classes; });
  if (stray != eval.labels.end()) {
    Refuse(files.labels, "sample ", stray - eval.labels.begin(), " has the label ", int{*stray},
           ", but the training labels end at ", classes - 1);
  }
  return eval;
}

}  // namespace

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

IdxFolder ReadIdxFolder(const fs::path& folder) {
  if (std::error_code error; !fs::is_directory(folder, error)) {
    Refuse(folder, "cannot open the data folder: ", error ? error.message() : "it is a file");
  }
  // torchvision downloads into raw/.
  for (const fs::path& place : {folder, folder / "raw"}) {
    const std::optional<SplitFiles> train = FindSplit(place, "train");
    if (!train) continue;
    const std::optional<SplitFiles> eval = FindSplit(place, "t10k");
    IdxFolder data{.train = ReadSplit(*train)};
    if (eval) data.eval = ReadEvalSplit(*eval, data.train);
    return data;
  }
  Refuse(folder,
         "found no train-images-idx3-ubyte and train-labels-idx1-ubyte, with or without .gz, here "
         "or in raw/, and no train/ folder of images");
}

}  // namespace gradsum
