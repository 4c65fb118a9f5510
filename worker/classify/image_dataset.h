#pragma once

#include <cstdint>
#include <iterator>
#include <memory>
#include <utility>

#include "worker/classify/image_folder.h"
#include "worker/task/data.h"

namespace gradsum {

struct ImageOptions {
  int64_t side = 224;
  // A random view of each image, in place of the central one.
  bool augment = false;
};

// Decodes a file for each sample: "image", uint8 of shape [side, side, 3], and "label", an int64
// scalar. Thread-safe. Copies share the list.
class ImageDataset : public Dataset {
 public:
  ImageDataset(ImageList list, ImageOptions options)
      : list_(std::make_shared<const ImageList>(std::move(list))), options_(options) {}

  int64_t Size() const override { return std::ssize(list_->images); }
  Sample Get(int64_t index, uint64_t seed) const override;
  uint64_t Fingerprint() const override { return HashListing(*list_); }

 private:
  std::shared_ptr<const ImageList> list_;
  ImageOptions options_;
};

}  // namespace gradsum
