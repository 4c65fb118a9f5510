#include "worker/classify/classify_data.h"

#include <algorithm>
#include <string>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>

#include "worker/classify/idx_folder.h"
#include "worker/classify/image_file.h"
#include "worker/classify/image_folder.h"
#include "worker/classify/views.h"

namespace gradsum {
namespace {

constexpr int64_t kDefaultImageSide = 224;
constexpr int64_t kMaxImageSide = 4096;

// Decodes a file for each sample. Copies share the list.
class ImageDataset : public Dataset {
 public:
  // `augment` takes a random view of each image, in place of the central one.
  ImageDataset(ImageList list, int64_t side, bool augment)
      : list_(std::make_shared<const ImageList>(std::move(list))), side_(side), augment_(augment) {}

  int64_t Size() const override { return std::ssize(list_->images); }
  uint64_t Fingerprint() const override { return HashListing(*list_); }

  Sample Get(int64_t index, uint64_t seed) const override {
    const ListedImage& listed = list_->images.at(index);
    const RgbImage whole = ReadImageFile(list_->root / listed.path);
    const View view =
        augment_ ? RandomView(whole.size, side_, seed) : CentreView(whole.size, side_);

    const at::Tensor image = at::empty({side_, side_, kRgbChannels}, at::kByte);
    std::ranges::copy(Render(whole, view).pixels, image.mutable_data_ptr<uint8_t>());
    return {{"image", image}, {"label", at::scalar_tensor(listed.label, at::kLong)}};
  }

 private:
  std::shared_ptr<const ImageList> list_;
  int64_t side_;
  bool augment_;
};

at::Tensor AdoptAsTensor(std::vector<uint8_t> bytes, at::IntArrayRef shape) {
  const auto owner = std::make_shared<std::vector<uint8_t>>(std::move(bytes));
  return at::from_blob(owner->data(), shape, [owner](void* /*data*/) {}, at::kByte);
}

// A sample is two views. Copies of a dataset and its samples share the memory and keep it alive.
class MemoryDataset : public Dataset {
 public:
  explicit MemoryDataset(LabelledImages images) : fingerprint_(HashContents(images)) {
    const int64_t count = std::ssize(images.labels);
    const auto [height, width, channels] = images.shape;
    images_ = AdoptAsTensor(std::move(images.pixels), {count, height, width, channels});
    labels_ = AdoptAsTensor(std::move(images.labels), {count});
  }

  int64_t Size() const override { return labels_.size(0); }
  uint64_t Fingerprint() const override { return fingerprint_; }

  Sample Get(int64_t index, uint64_t /*seed*/) const override {
    return {{"image", images_.select(0, index)}, {"label", labels_.select(0, index)}};
  }

 private:
  uint64_t fingerprint_;
  at::Tensor images_;
  at::Tensor labels_;
};

template <typename SomeDataset>
auto CopiesOf(SomeDataset dataset) {
  return [dataset = std::move(dataset)] { return std::make_unique<SomeDataset>(dataset); };
}

ClassifyData OpenImageFolder(const TaskArgs& args) {
  const int64_t side = args.Int("image_size", kDefaultImageSide);
  if (side < 1 || side > kMaxImageSide) {
    args.Refuse("image_size", "must be from 1 to " + std::to_string(kMaxImageSide));
  }
  const bool augment = args.Bool("augment", true);
  ImageFolder folder = ListImageFolder(args.Path("data"));
  ClassifyData data{.shape = {.height = side, .width = side, .channels = kRgbChannels},
                    .classes = std::ssize(folder.classes),
                    // ImageNet's, which torchvision's pretrained weights expect.
                    .mean = {0.485 * 255, 0.456 * 255, 0.406 * 255},
                    .deviation = {0.229 * 255, 0.224 * 255, 0.225 * 255}};
  data.splits[Split::kTrain] = CopiesOf(ImageDataset(std::move(folder.train), side, augment));
  if (folder.eval) {
    data.splits[Split::kEval] =
        CopiesOf(ImageDataset(*std::move(folder.eval), side, /*augment=*/false));
  }
  return data;
}

ClassifyData OpenIdxFolder(const TaskArgs& args) {
  IdxFolder folder = ReadIdxFolder(args.Path("data"));
  for (const char* key : {"image_size", "augment"}) {
    if (args.Has(key)) args.Refuse(key, "applies only to image folders, not to IDX files");
  }
  const ImageShape shape = folder.train.shape;
  const PixelStatistics pixels = MeasurePixels(folder.train);
  ClassifyData data{.shape = shape,
                    .classes = ClassCount(folder.train),
                    .mean = std::vector(shape.channels, pixels.mean),
                    .deviation = std::vector(shape.channels, pixels.deviation)};
  data.splits[Split::kTrain] = CopiesOf(MemoryDataset(std::move(folder.train)));
  if (folder.eval) data.splits[Split::kEval] = CopiesOf(MemoryDataset(*std::move(folder.eval)));
  return data;
}

}  // namespace

ClassifyData OpenClassifyData(const TaskArgs& args) {
  return IsImageFolder(args.Path("data")) ? OpenImageFolder(args) : OpenIdxFolder(args);
}

}  // namespace gradsum
