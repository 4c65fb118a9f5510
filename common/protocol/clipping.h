#pragma once

#include <algorithm>

namespace gradsum {

inline constexpr double kClipEpsilon = 1e-6;

// What a gradient is multiplied by, as in torch.nn.utils.clip_grad_norm_. A `max_norm` of 0 is off.
inline double ClipScale(double max_norm, double norm) {
  return max_norm > 0 ? std::min(1.0, max_norm / (norm + kClipEpsilon)) : 1;
}

}  // namespace gradsum
