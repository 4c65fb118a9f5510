#include "worker/task/optimizer_fields.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <c10/util/Type.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "common/base/input_error.h"

namespace gradsum {
namespace {

namespace optim = torch::optim;

std::map<std::string, ParamStateType> BuiltInTypes() {
  const auto sgd = [](StateFields& fields, optim::SGDParamState& state) {
    fields.Add("momentum_buffer", state.momentum_buffer());
  };
  const auto adam = [](StateFields& fields, auto& state) {
    fields.Add("step", state.step());
    fields.Add("exp_avg", state.exp_avg());
    fields.Add("exp_avg_sq", state.exp_avg_sq());
    fields.Add("max_exp_avg_sq", state.max_exp_avg_sq());
  };
  const auto rmsprop = [](StateFields& fields, optim::RMSpropParamState& state) {
    fields.Add("step", state.step());
    fields.Add("square_avg", state.square_avg());
    fields.Add("momentum_buffer", state.momentum_buffer());
    fields.Add("grad_avg", state.grad_avg());
  };
  const auto adagrad = [](StateFields& fields, optim::AdagradParamState& state) {
    fields.Add("step", state.step());
    fields.Add("sum", state.sum());
  };
  return {{"sgd", ParamStateType::Of<optim::SGDParamState>(sgd)},
          {"adam", ParamStateType::Of<optim::AdamParamState>(adam)},
          {"adamw", ParamStateType::Of<optim::AdamWParamState>(adam)},
          {"rmsprop", ParamStateType::Of<optim::RMSpropParamState>(rmsprop)},
          {"adagrad", ParamStateType::Of<optim::AdagradParamState>(adagrad)}};
}

std::optional<double> LrIn(const optim::OptimizerOptions& options) {
  try {
    return options.get_lr();
  } catch (const c10::Error&) {
    // The base class's get_lr throws.
    return std::nullopt;
  }
}

// The names begin with the optimizer's, so that one optimizer refuses the state of another.
void AddOptions(StateCodec& fields, optim::OptimizerOptions& options) {
  const auto add_adam = [&](auto& adam) {
    fields.Add("beta1", std::get<0>(adam.betas()));
    fields.Add("beta2", std::get<1>(adam.betas()));
    fields.Add("eps", adam.eps());
    fields.Add("weight_decay", adam.weight_decay());
    fields.Add("amsgrad", adam.amsgrad());
  };
  if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&options)) {
    fields.Add("sgd/momentum", sgd->momentum());
    fields.Add("sgd/dampening", sgd->dampening());
    fields.Add("sgd/weight_decay", sgd->weight_decay());
    fields.Add("sgd/nesterov", sgd->nesterov());
  } else if (auto* adam = dynamic_cast<optim::AdamOptions*>(&options)) {
    fields.Within("adam", [&] { add_adam(*adam); });
  } else if (auto* adamw = dynamic_cast<optim::AdamWOptions*>(&options)) {
    fields.Within("adamw", [&] { add_adam(*adamw); });
  } else if (auto* rmsprop = dynamic_cast<optim::RMSpropOptions*>(&options)) {
    fields.Add("rmsprop/alpha", rmsprop->alpha());
    fields.Add("rmsprop/eps", rmsprop->eps());
    fields.Add("rmsprop/weight_decay", rmsprop->weight_decay());
    fields.Add("rmsprop/momentum", rmsprop->momentum());
    fields.Add("rmsprop/centered", rmsprop->centered());
  } else if (auto* adagrad = dynamic_cast<optim::AdagradOptions*>(&options)) {
    fields.Add("adagrad/lr_decay", adagrad->lr_decay());
    fields.Add("adagrad/weight_decay", adagrad->weight_decay());
    fields.Add("adagrad/eps", adagrad->eps());
  }
  if (const std::optional<double> current = LrIn(options)) {
    double lr = *current;
    fields.Add("lr", lr);
    // Options whose rate never changes need no set_lr.
    if (lr != *current) options.set_lr(lr);
  }
}

[[noreturn]] void ThrowMisfit(const std::string& what) {
  throw InputError(absl::StrCat("the run's state doesn't fit the task: ", what,
                                ". Use the task that the run began with, or start a new run"));
}

}  // namespace

OptimizerFields::OptimizerFields(const torch::nn::Module& model,
                                 const std::vector<ParamStateType>& own_types)
    : types_(BuiltInTypes()) {
  for (const auto& item : model.named_parameters()) {
    if (names_.emplace(item.value().unsafeGetTensorImpl(), item.key()).second) {
      parameters_.emplace(item.key(), item.value());
    }
  }
  for (size_t i = 0; i < own_types.size(); ++i) {
    types_.emplace(absl::StrCat("param_states[", i, "]"), own_types[i]);
  }
}

void OptimizerFields::Check(const optim::Optimizer& optimizer) const {
  if (dynamic_cast<const optim::LBFGS*>(&optimizer) != nullptr) {
    throw InputError(
        "LBFGS computes the loss again within its step, but an optimizer gets one gradient per "
        "step. Use one whose step needs no closure; if it is your own, name its per-parameter "
        "state in UpdateConfig::param_states");
  }
  for (const auto& group : optimizer.param_groups()) NamesIn(group);
}

std::vector<std::string> OptimizerFields::NamesIn(const optim::OptimizerParamGroup& group) const {
  std::vector<std::string> names;
  for (const at::Tensor& parameter : group.params()) {
    const auto found = names_.find(parameter.unsafeGetTensorImpl());
    if (found == names_.end()) {
      throw InputError(c10::str("an optimizer has a tensor of shape ", parameter.sizes(),
                                " that is no parameter of the model, so its gradient would not be "
                                "summed over the devices; register it in the model"));
    }
    names.push_back(found->second);
  }
  return names;
}

void OptimizerFields::Add(StateCodec& fields, optim::Optimizer& optimizer) const {
  auto& groups = optimizer.param_groups();
  size_t count = groups.size();
  fields.Add("groups", count);
  for (size_t i = 0; i < count; ++i) {
    fields.Within(absl::StrCat("groups/", i), [&] { AddGroup(fields, optimizer, i); });
  }
  if (count < groups.size()) ThrowMisfit("an optimizer has gained a parameter group");

  std::vector<std::string> with_state;
  for (const auto& [key, state] : optimizer.state()) {
    if (!names_.contains(key)) {
      throw InputError(
          "an optimizer's state() has a key that is no parameter of the model; use "
          "parameter.unsafeGetTensorImpl() as the key, as LibTorch's optimizers do");
    }
    if (state) with_state.push_back(names_.at(key));
  }
  std::ranges::sort(with_state);
  fields.Add("with_state", with_state);
  std::ranges::sort(with_state);
  for (const auto& [name, parameter] : parameters_) {
    void* key = parameter.unsafeGetTensorImpl();
    if (std::ranges::binary_search(with_state, name)) {
      fields.Within("state/" + name, [&] { AddState(fields, optimizer, key); });
    } else {
      optimizer.state().erase(key);
    }
  }
}

void OptimizerFields::AddGroup(StateCodec& fields, optim::Optimizer& optimizer,
                               size_t index) const {
  auto& groups = optimizer.param_groups();
  std::vector<std::string> names;
  if (index < groups.size()) names = NamesIn(groups[index]);
  fields.Add("params", names);
  // A hook may have added the group since the optimizer was built.
  if (index == groups.size()) {
    std::vector<at::Tensor> parameters;
    for (const std::string& name : names) {
      if (!parameters_.contains(name)) ThrowMisfit("the model has no parameter " + name);
      parameters.push_back(parameters_.at(name));
    }
    optimizer.add_param_group(std::move(parameters));
  }
  if (names != NamesIn(groups[index])) {
    ThrowMisfit(absl::StrCat("an optimizer's group ", index, " has other parameters"));
  }
  AddOptions(fields, groups[index].options());
}

void OptimizerFields::AddState(StateCodec& fields, optim::Optimizer& optimizer, void* key) const {
  std::unique_ptr<optim::OptimizerParamState>& state = optimizer.state()[key];
  std::string current;
  if (const optim::OptimizerParamState* held = state.get()) {
    const auto known = std::ranges::find(types_, std::type_index(typeid(*held)),
                                         [](const auto& entry) { return entry.second.type; });
    if (known == types_.end()) {
      const std::string type = c10::demangle(typeid(*held).name());
      throw InputError(absl::StrCat(
          "an optimizer keeps state of the type ", type, ", which can't be checkpointed until its ",
          "members are named. Add gradsum::ParamStateType::Of<", type,
          ">([](auto& fields, auto& state) { fields.Add(\"name\", state.member); }) to "
          "UpdateConfig::param_states"));
    }
    current = known->first;
  }
  std::string stored = current;
  // In brackets, to keep clear of the names of members.
  fields.Add("(type)", stored);
  if (!types_.contains(stored)) ThrowMisfit("the task has no " + stored);
  if (stored != current) state = types_.at(stored).make();
  types_.at(stored).add(fields, *state);
}

std::optional<double> LearningRateOf(const optim::Optimizer& optimizer) {
  const auto& groups = optimizer.param_groups();
  return groups.empty() ? std::nullopt : LrIn(groups[0].options());
}

}  // namespace gradsum
