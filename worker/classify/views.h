#pragma once

#include <cstdint>

#include "worker/classify/rgb_image.h"

namespace gradsum {

struct Box {
  int64_t top = 0;
  int64_t left = 0;
  Dimensions size;

  bool operator==(const Box&) const = default;
};

// Cut out `source`, scale it to `scaled`, keep the `window` of that, and perhaps mirror it. Each
// box is not empty and lies within what it is cut from.
struct View {
  Box source;
  Dimensions scaled;
  Box window;
  bool mirrored = false;

  bool operator==(const View&) const = default;
};

// torchvision's Resize(side * 8 // 7), then CenterCrop(side): 256 and 224 for ImageNet.
View CentreView(Dimensions image, int64_t side);

// Distributed as torchvision's RandomResizedCrop(side), then RandomHorizontalFlip(). A function of
// its arguments alone.
View RandomView(Dimensions image, int64_t side, uint64_t seed);

// Scales with Pillow's antialiased bilinear filter, along each row first. Only the window is
// computed, so a long thin image costs no more than a square one.
RgbImage Render(const RgbImage& image, const View& view);

}  // namespace gradsum
