#include "common/optim/optimizer.h"

#include <stdexcept>

#include <ATen/ops/_fused_adagrad.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/scalar_tensor.h>

namespace gradsum {
namespace {

at::TensorList StateIf(bool wanted, const Slices& slices, const std::string& name) {
  return wanted ? slices.state.at(name) : at::TensorList();
}

std::vector<at::Tensor> StepTensors(int64_t step, const Slices& slices) {
  return {slices.weights.size(),
          at::scalar_tensor(step, slices.weights[0].options().dtype(at::kFloat))};
}

void Adam(bool decoupled, const v1::Hyperparameters& s, double lr, int64_t step,
          const Slices& slices) {
  const auto call = [&](auto fused) {
    fused(slices.weights, slices.gradients, slices.state.at("exp_avg"),
          slices.state.at("exp_avg_sq"), StateIf(s.amsgrad(), slices, "max_exp_avg_sq"),
          StepTensors(step, slices), lr, s.beta1(), s.beta2(), s.weight_decay(), s.eps(),
          s.amsgrad(), s.maximize());
  };
  if (decoupled) {
    call([](const auto&... arguments) { at::_fused_adamw_(arguments...); });
  } else {
    call([](const auto&... arguments) { at::_fused_adam_(arguments...); });
  }
}

// ATen has no fused kernel for RMSprop.
void RmsProp(const v1::Hyperparameters& s, double lr, const Slices& slices) {
  for (size_t i = 0; i < slices.weights.size(); ++i) {
    const at::Tensor& weights = slices.weights[i];
    at::Tensor gradient = s.maximize() ? slices.gradients[i].neg() : slices.gradients[i];
    if (s.weight_decay() != 0) gradient = gradient.add(weights, s.weight_decay());
    at::Tensor variance = slices.state.at("square_avg")[i];
    variance.mul_(s.alpha()).addcmul_(gradient, gradient, 1 - s.alpha());
    if (s.centered()) {
      const at::Tensor& mean = slices.state.at("grad_avg")[i].lerp_(gradient, 1 - s.alpha());
      variance = variance.addcmul(mean, mean, -1);
    }
    const at::Tensor divisor = variance.sqrt().add_(s.eps());
    if (s.momentum() != 0) {
      const at::Tensor& velocity = slices.state.at("momentum_buffer")[i];
      weights.add_(velocity.mul_(s.momentum()).addcdiv_(gradient, divisor), -lr);
    } else {
      weights.addcdiv_(gradient, divisor, -lr);
    }
  }
}

}  // namespace

void ApplyOptimizer(const Rule& rule, double lr_factor, int64_t step, const Slices& slices) {
  const v1::Hyperparameters& settings = *rule.settings;
  const double lr = settings.lr() * lr_factor;
  switch (rule.algorithm) {
    case v1::ALGORITHM_SGD:
      return at::_fused_sgd_(slices.weights, slices.gradients,
                             StateIf(settings.momentum() != 0, slices, "momentum_buffer"),
                             settings.weight_decay(), settings.momentum(), lr, settings.dampening(),
                             settings.nesterov(), settings.maximize(),
                             /*is_first_step=*/step == 1 && settings.momentum() != 0);
    case v1::ALGORITHM_ADAM:
    case v1::ALGORITHM_ADAMW:
      return Adam(rule.algorithm == v1::ALGORITHM_ADAMW, settings, lr, step, slices);
    case v1::ALGORITHM_RMSPROP:
      return RmsProp(settings, lr, slices);
    case v1::ALGORITHM_ADAGRAD:
      return at::_fused_adagrad_(slices.weights, slices.gradients, slices.state.at("sum"),
                                 StepTensors(step, slices), lr, settings.lr_decay(),
                                 settings.weight_decay(), settings.eps(), settings.maximize());
    default:
      throw std::invalid_argument("the job names no optimizer for dense gradients");
  }
}

}  // namespace gradsum
