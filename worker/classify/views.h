#pragma once

#include <cstdint>

#include "worker/classify/resize.h"

namespace gradsum {

// torchvision's Resize(side * 8 // 7), then CenterCrop(side): 256 and 224 for ImageNet.
View CentreView(Dimensions image, int64_t side);

// Distributed as torchvision's RandomResizedCrop(side), then RandomHorizontalFlip(). A function of
// its arguments alone.
View RandomView(Dimensions image, int64_t side, uint64_t seed);

}  // namespace gradsum
