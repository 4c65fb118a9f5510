#include "worker/verify/dropout_off.h"

#include <optional>

#include <ATen/core/Tensor.h>
#include <ATen/ops/alpha_dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/feature_alpha_dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/feature_dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>

#include "worker/model/composite_overrides.h"

namespace gradsum {
namespace {

namespace original = at::compositeimplicitautograd;

// What torch.compile traces now may run in training later, so it keeps its dropout.
bool IsTraced(const at::Tensor& input) {
  return input.key_set().has(c10::DispatchKey::Python) ||
         input.key_set().has(c10::DispatchKey::Functionalize);
}

template <auto kDrop>
at::Tensor Keep(const at::Tensor& input, double rate, bool train) {
  return kDrop(input, rate, train && IsTraced(input));
}

template <auto kDrop>
at::Tensor& KeepInPlace(at::Tensor& input, double rate, bool train) {
  return kDrop(input, rate, train && IsTraced(input));
}

at::Tensor Attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const std::optional<at::Tensor>& mask, double rate, bool is_causal,
                  std::optional<double> scale, bool enable_gqa) {
  return original::scaled_dot_product_attention(query, key, value, mask, IsTraced(query) ? rate : 0,
                                                is_causal, scale, enable_gqa);
}

void AddKernels(torch::Library& library) {
  library.impl("dropout", TORCH_FN(Keep<original::dropout>));
  library.impl("dropout_", TORCH_FN(KeepInPlace<original::dropout_>));
  library.impl("feature_dropout", TORCH_FN(Keep<original::feature_dropout>));
  library.impl("feature_dropout_", TORCH_FN(KeepInPlace<original::feature_dropout_>));
  library.impl("alpha_dropout", TORCH_FN(Keep<original::alpha_dropout>));
  library.impl("alpha_dropout_", TORCH_FN(KeepInPlace<original::alpha_dropout_>));
  library.impl("feature_alpha_dropout", TORCH_FN(Keep<original::feature_alpha_dropout>));
  library.impl("feature_alpha_dropout_", TORCH_FN(KeepInPlace<original::feature_alpha_dropout_>));
  library.impl("scaled_dot_product_attention", TORCH_FN(Attend));
}

}  // namespace

struct DropoutOff::Kernels {
  std::list<torch::Library> libraries = OverrideComposites(AddKernels);
};

DropoutOff::DropoutOff() : kernels_(std::make_unique<Kernels>()) {}

DropoutOff::~DropoutOff() = default;

}  // namespace gradsum
