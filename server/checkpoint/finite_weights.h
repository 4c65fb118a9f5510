#pragma once

#include <string>

#include <ATen/core/Tensor.h>
#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "server/checkpoint/frozen_file.h"

// Diverged weights must not replace good weights. In a write, kAborted means only divergence.

namespace gradsum {

absl::Status CheckFinite(const std::string& name, const at::Tensor& weights);

// A flat tensor on `bytes`, which it doesn't own.
at::Tensor WrapValues(absl::string_view bytes, v1::Dtype dtype);

// Checks only norm layers' running statistics, since other buffers, such as masks, may rightly be
// infinite.
absl::Status CheckFinite(const v1::Schema& schema, const UntrainedBytes& untrained);

}  // namespace gradsum
