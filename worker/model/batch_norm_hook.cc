#include "worker/model/batch_norm_hook.h"

#include <optional>
#include <utility>

#include <ATen/Context.h>
#include <ATen/ops/batch_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/instance_norm_compositeimplicitautograd_dispatch.h>
#include <absl/cleanup/cleanup.h>

#include "worker/model/composite_overrides.h"
#include "worker/task/intercept.h"

namespace gradsum {
namespace {

namespace original = at::compositeimplicitautograd;
using Optional = std::optional<at::Tensor>;

// The dispatcher's kernels are plain functions. Not per thread: on a GPU, activation checkpointing
// runs forward again on autograd's thread.
BatchNormHook& Hook() {
  static BatchNormHook hook;
  return hook;
}

thread_local bool in_instance_norm = false;

at::Tensor RunHook(const at::Tensor& input, const Optional& weight, const Optional& bias,
                   const Optional& mean, const Optional& variance, bool training, double momentum,
                   double eps, bool cudnn) {
  if (Hook() && !in_instance_norm) {
    // The hook may update statistics in a call whose arguments say that it won't.
    c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    keys.excluded_ = keys.excluded_.remove(kWritesKey);
    const c10::impl::ForceDispatchKeyGuard watch_writes(keys);
    const at::Tensor none;
    at::Tensor result =
        Hook()({input, weight.value_or(none), bias.value_or(none), mean.value_or(none),
                variance.value_or(none), training, momentum, eps});
    if (result.defined()) return result;
  }
  return original::batch_norm(input, weight, bias, mean, variance, training, momentum, eps, cudnn);
}

// On the CPU, LibTorch's backward gives a wrong gradient for one sample whose values or gradient
// have their channels last. A share may have one sample where the batch has many.
at::Tensor BatchNorm(const at::Tensor& input, const Optional& weight, const Optional& bias,
                     const Optional& mean, const Optional& variance, bool training, double momentum,
                     double eps, bool cudnn) {
  const bool at_risk = !in_instance_norm && !IsTraced(input) && !input.is_cuda() &&
                       input.dim() > 2 && input.size(0) == 1;
  at::Tensor result = RunHook(at_risk ? input.contiguous() : input, weight, bias, mean, variance,
                              training, momentum, eps, cudnn);
  if (at_risk && result.requires_grad()) {
    result.register_hook([](const at::Tensor& gradient) {
      return gradient.defined() ? gradient.contiguous() : gradient;
    });
  }
  return result;
}

// instance_norm is built on batch_norm, but its statistics belong to one sample.
at::Tensor InstanceNorm(const at::Tensor& input, const Optional& weight, const Optional& bias,
                        const Optional& mean, const Optional& variance, bool use_input_stats,
                        double momentum, double eps, bool cudnn) {
  in_instance_norm = true;
  const absl::Cleanup leave = [] { in_instance_norm = false; };
  if (const at::Tensor none; Hook() && use_input_stats && mean.value_or(none).defined()) {
    return Hook()({input, weight.value_or(none), bias.value_or(none), mean.value_or(none),
                   variance.value_or(none), /*training=*/true, momentum, eps,
                   /*per_instance=*/true});
  }
  return original::instance_norm(input, weight, bias, mean, variance, use_input_stats, momentum,
                                 eps, cudnn);
}

}  // namespace

void SetBatchNormHook(BatchNormHook hook) {
  static const auto kernels = OverrideComposites([](torch::Library& library) {
    library.impl("batch_norm", TORCH_FN(BatchNorm));
    library.impl("instance_norm", TORCH_FN(InstanceNorm));
  });
  Hook() = std::move(hook);
}

at::Tensor NormalizeInstances(const BatchNormCall& call, const at::Tensor& mean,
                              const at::Tensor& variance) {
  return original::instance_norm(call.input, call.weight, call.bias, mean, variance,
                                 /*use_input_stats=*/true, call.momentum, call.eps,
                                 at::globalContext().userEnabledCuDNN());
}

at::Tensor Normalize(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& mean, const at::Tensor& variance, double eps) {
  return original::batch_norm(input, weight, bias, mean, variance, /*training=*/false, 0, eps,
                              at::globalContext().userEnabledCuDNN());
}

}  // namespace gradsum
