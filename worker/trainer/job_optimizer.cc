#include "worker/trainer/job_optimizer.h"

#include <tuple>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "common/config/optimizer_state.h"
#include "common/layout/stored_tensors.h"
#include "common/optim/optimizer.h"
#include "common/tensor/dtype.h"
#include "common/tensor/real.h"
#include "worker/trainer/gradients.h"

namespace gradsum {
namespace {

// The real numbers of a tensor that has no gaps, in the order of their memory.
at::Tensor InMemoryOrder(const at::Tensor& tensor) {
  const at::Tensor real = AsReal(tensor);
  return real.is_contiguous() ? real : real.as_strided({real.numel()}, {1});
}

}  // namespace

JobOptimizer::JobOptimizer(const v1::Optimizer& optimizer, const Replica& replica) {
  const std::vector<std::string> names = StateNames(optimizer, replica.schema());
  for (int i = 0; i < replica.schema().parameters_size(); ++i) {
    const v1::TensorSpec& spec = replica.schema().parameters(i);
    const at::Tensor& tensor = replica.parameters()[i];
    Parameter parameter = {spec, RuleFor(optimizer, spec), tensor, tensor};
    const at::ScalarType type = ToScalarType(WeightsOf(spec).dtype());
    if (type != tensor.scalar_type() || !tensor.is_non_overlapping_and_dense()) {
      parameter.weights = at::empty_like(tensor, type).copy_(tensor);
    }
    for (const std::string& name : names) {
      parameter.arrays[name] = at::empty_like(parameter.weights);
    }
    parameter.steps = at::zeros({}, at::kLong);
    parameters_.push_back(std::move(parameter));
  }
  Reset();
}

void JobOptimizer::Reset() {
  for (const Parameter& parameter : parameters_) {
    parameter.steps.zero_();
    for (const auto& [name, array] : parameter.arrays) {
      AsReal(array).fill_(InitialState(parameter.rule));
    }
  }
}

void JobOptimizer::Step(const std::vector<at::Tensor>& gradients, double lr_factor) {
  std::map<std::tuple<Rule, int64_t, at::ScalarType>, Slices> calls;
  std::vector<at::Tensor> masters;
  std::vector<at::Tensor> rounded;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    Parameter& parameter = parameters_[i];
    if (!gradients[i].defined()) continue;
    const at::Tensor weights = InMemoryOrder(parameter.weights);
    const int64_t step = ++*parameter.steps.mutable_data_ptr<int64_t>();
    Slices& slices = calls[{parameter.rule, step, weights.scalar_type()}];
    slices.weights.push_back(weights);
    slices.gradients.push_back(InMemoryOrder(InLayoutOf(parameter.weights, gradients[i])));
    for (auto& [name, array] : parameter.arrays) {
      // A hook may have given the parameter other strides.
      array = InLayoutOf(parameter.weights, array);
      slices.state[name].push_back(InMemoryOrder(array));
    }
    if (!parameter.has_master()) continue;
    masters.push_back(parameter.weights);
    rounded.push_back(parameter.in_model);
  }
  for (const auto& [key, slices] : calls) {
    ApplyOptimizer(std::get<Rule>(key), lr_factor, std::get<int64_t>(key), slices);
  }
  if (!masters.empty()) at::_foreach_copy_(rounded, masters);
}

void JobOptimizer::AdoptParameters() {
  for (const Parameter& parameter : parameters_) {
    if (!parameter.has_master()) continue;
    const at::Tensor& master = parameter.weights;
    const at::Tensor untouched = master.to(parameter.in_model.dtype()).eq(parameter.in_model);
    master.copy_(at::where(untouched, master, parameter.in_model.to(master.dtype())));
  }
}

std::vector<std::pair<v1::TensorSpec, at::Tensor>> JobOptimizer::State() const {
  std::vector<std::pair<v1::TensorSpec, at::Tensor>> state;
  for (const Parameter& parameter : parameters_) {
    state.emplace_back(StepCountOf(parameter.spec), parameter.steps);
    for (const auto& [name, array] : parameter.arrays) {
      state.emplace_back(ArrayOf(parameter.spec, name), array);
    }
  }
  return state;
}

}  // namespace gradsum
