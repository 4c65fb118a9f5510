#pragma once

#include <cmath>
#include <string>

#include <ATen/core/Tensor.h>
#include <absl/status/status.h>
#include <absl/strings/str_cat.h>

namespace gradsum {

// Weights that have diverged must not take the place of good ones. kAborted stands for that alone.
inline absl::Status CheckFinite(const std::string& name, const at::Tensor& weights) {
  // The sum is many times quicker.
  if (std::isfinite(weights.sum().item<double>()) || weights.isfinite().all().item<bool>()) {
    return absl::OkStatus();
  }
  return absl::AbortedError(absl::StrCat(
      "the model has diverged: the weights of \"", name,
      "\" are not finite. Try clip_grad_norm or a lower lr: --allow-change optimizer.lr goes on "
      "from the latest checkpoint"));
}

}  // namespace gradsum
