#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "worker/classify/labelled_images.h"
#include "worker/task/data.h"

namespace gradsum {

// A sample is two uint8 views: "image", [height, width, channel], and "label", a scalar. Copies of
// a dataset and its samples share the memory and keep it alive.
class MemoryDataset : public Dataset {
 public:
  explicit MemoryDataset(LabelledImages images);

  int64_t Size() const override { return labels_.size(0); }
  Sample Get(int64_t index, uint64_t seed) const override;
  uint64_t Fingerprint() const override { return fingerprint_; }

 private:
  uint64_t fingerprint_;
  at::Tensor images_;
  at::Tensor labels_;
};

}  // namespace gradsum
