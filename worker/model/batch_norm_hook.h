#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

namespace gradsum {

// The arguments of aten::batch_norm. Any tensor but the input may be undefined.
struct BatchNormCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  bool training = false;
  double momentum = 0;
  double eps = 0;
  // The call is of aten::instance_norm, and updates running statistics.
  bool per_instance = false;
};

// Gives the result of a call, or an undefined tensor to leave it to LibTorch.
using BatchNormHook = std::function<at::Tensor(BatchNormCall)>;

// Offers `hook` every call of aten::batch_norm in the process, and those of aten::instance_norm
// that update running statistics. Null removes it. No model may be running.
void SetBatchNormHook(BatchNormHook hook);

// LibTorch's own InstanceNorm for `call`. Updates `mean` and `variance` if they are defined.
at::Tensor NormalizeInstances(const BatchNormCall& call, const at::Tensor& mean,
                              const at::Tensor& variance);

// LibTorch's own BatchNorm with fixed statistics.
at::Tensor Normalize(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& mean, const at::Tensor& variance, double eps);

}  // namespace gradsum
