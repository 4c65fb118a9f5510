#pragma once

#include <algorithm>

namespace gradsum {

// What a gradient is multiplied by, as in torch.nn.utils.clip_grad_norm_. A `max_norm` of 0 is off.
inline double ClipScale(double max_norm, double norm) {
  return max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1;
}

}  // namespace gradsum
