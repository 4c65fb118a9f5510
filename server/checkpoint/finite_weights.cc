#include "server/checkpoint/finite_weights.h"

#include <cmath>

#include <ATen/ops/view_as_real.h>

#include "common/base/status.h"
#include "common/layout/tensor_spec.h"
#include "common/tensor/dtype.h"
#include "common/tensor/wrap.h"

namespace gradsum {

absl::Status CheckFinite(const std::string& name, const at::Tensor& weights) {
  if (weights.is_complex()) return CheckFinite(name, at::view_as_real(weights));
  // The sum is many times quicker.
  if (std::isfinite(weights.sum().item<double>()) || weights.isfinite().all().item<bool>()) {
    return absl::OkStatus();
  }
  return absl::AbortedError(
      absl::StrCat("the model has diverged: the weights of \"", name,
                   "\" are not finite. Check the data, or try clip_grad_norm or a lower lr. With "
                   "--allow-change, the job goes on from its latest checkpoint"));
}

at::Tensor WrapValues(absl::string_view bytes, v1::Dtype dtype) {
  return Wrap(bytes.data(), bytes.size() / ElementBytes(dtype), ToScalarType(dtype), at::kCPU);
}

absl::Status CheckFinite(const v1::Schema& schema, const UntrainedBytes& untrained) {
  for (int i = 0; i < schema.untrained_size(); ++i) {
    const v1::TensorSpec& spec = schema.untrained(i);
    const std::string& name = spec.names(0);
    const at::ScalarType type = ToScalarType(spec.dtype());
    if (!at::isFloatingType(type) || untrained[i]->empty() ||
        (!name.ends_with("running_mean") && !name.ends_with("running_var"))) {
      continue;
    }
    GRADSUM_RETURN_IF_ERROR(CheckFinite(name, WrapValues(*untrained[i], spec.dtype())));
  }
  return absl::OkStatus();
}

}  // namespace gradsum
