#pragma once

#include <string>

#include <ATen/core/Tensor.h>
#include <absl/status/status.h>

#include "server/checkpoint/frozen_file.h"

// Weights that have diverged must not take the place of good ones. kAborted stands for that alone.

namespace gradsum {

absl::Status CheckFinite(const std::string& name, const at::Tensor& weights);

// Only norm layers' running statistics, since other buffers, such as masks, may rightly be
// infinite.
absl::Status CheckFinite(const v1::Schema& schema, const KeptBytes& kept);

}  // namespace gradsum
