#include "worker/classify/memory_dataset.h"

#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include <ATen/ops/from_blob.h>

namespace gradsum {
namespace {

at::Tensor AdoptAsTensor(std::vector<uint8_t> bytes, at::IntArrayRef shape) {
  const auto owner = std::make_shared<std::vector<uint8_t>>(std::move(bytes));
  return at::from_blob(owner->data(), shape, [owner](void* /*data*/) {}, at::kByte);
}

}  // namespace

MemoryDataset::MemoryDataset(LabelledImages images) : fingerprint_(HashContents(images)) {
  const int64_t count = std::ssize(images.labels);
  const auto [height, width, channels] = images.shape;
  images_ = AdoptAsTensor(std::move(images.pixels), {count, height, width, channels});
  labels_ = AdoptAsTensor(std::move(images.labels), {count});
}

Sample MemoryDataset::Get(int64_t index, uint64_t /*seed*/) const {
  return {{"image", images_.select(0, index)}, {"label", labels_.select(0, index)}};
}

}  // namespace gradsum
