#include "worker/classify/classify_data.h"

#include <iterator>
#include <string>
#include <utility>

#include "worker/classify/idx_folder.h"
#include "worker/classify/image_dataset.h"
#include "worker/classify/image_folder.h"
#include "worker/classify/memory_dataset.h"
#include "worker/classify/rgb_image.h"

namespace gradsum {
namespace {

constexpr int64_t kMaxImageSide = 4096;

template <typename SomeDataset>
auto CopiesOf(SomeDataset dataset) {
  return [dataset = std::move(dataset)] { return std::make_unique<SomeDataset>(dataset); };
}

ImageOptions TrainingImageOptions(const TaskArgs& args) {
  const int64_t side = args.Int("image_size", ImageOptions().side);
  if (side < 1 || side > kMaxImageSide) {
    args.Refuse("image_size", "must be from 1 to " + std::to_string(kMaxImageSide));
  }
  return {.side = side, .augment = args.Bool("augment", true)};
}

ClassifyData OpenImageFolder(const TaskArgs& args) {
  const ImageOptions options = TrainingImageOptions(args);
  ImageFolder folder = ListImageFolder(args.Path("data"));
  ClassifyData data{
      .shape = {.height = options.side, .width = options.side, .channels = kRgbChannels},
      .classes = std::ssize(folder.classes),
      // ImageNet's, which torchvision's pretrained weights expect.
      .mean = {0.485 * 255, 0.456 * 255, 0.406 * 255},
      .deviation = {0.229 * 255, 0.224 * 255, 0.225 * 255}};
  data.splits[Split::kTrain] = CopiesOf(ImageDataset(std::move(folder.train), options));
  if (folder.eval) {
    data.splits[Split::kEval] =
        CopiesOf(ImageDataset(*std::move(folder.eval), {.side = options.side}));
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
