#include "worker/classify/image_dataset.h"

#include <algorithm>

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include "worker/classify/image_file.h"
#include "worker/classify/views.h"

namespace gradsum {

Sample ImageDataset::Get(int64_t index, uint64_t seed) const {
  const auto [side, augment] = options_;
  const ListedImage& listed = list_->images.at(index);
  const RgbImage whole = ReadImageFile(list_->root / listed.path);
  const View view = augment ? RandomView(whole.size, side, seed) : CentreView(whole.size, side);

  const at::Tensor image = at::empty({side, side, kRgbChannels}, at::kByte);
  std::ranges::copy(Render(whole, view).pixels, image.mutable_data_ptr<uint8_t>());
  return {{"image", image}, {"label", at::scalar_tensor(listed.label, at::kLong)}};
}

}  // namespace gradsum
