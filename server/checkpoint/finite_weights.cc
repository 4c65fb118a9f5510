#include "server/checkpoint/finite_weights.h"

#include <cmath>

#include <ATen/ops/from_blob.h>

#include "common/base/status.h"
#include "common/layout/tensor_spec.h"
#include "common/tensor/dtype.h"

namespace gradsum {

absl::Status CheckFinite(const std::string& name, const at::Tensor& weights) {
  // The sum is many times quicker.
  if (std::isfinite(weights.sum().item<double>()) || weights.isfinite().all().item<bool>()) {
    return absl::OkStatus();
  }
  return absl::AbortedError(
      absl::StrCat("the model has diverged: the weights of \"", name,
                   "\" are not finite. Check the data, or try clip_grad_norm or a lower lr. With "
                   "--allow-change, the job goes on from its latest checkpoint"));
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
    GRADSUM_RETURN_IF_ERROR(CheckFinite(
        name, at::from_blob(const_cast<char*>(untrained[i]->data()), {ElementCount(spec)}, type)));
  }
  return absl::OkStatus();
}

}  // namespace gradsum
