#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/task/state_codec.h"
#include "worker/task/update_config.h"

namespace torch::optim {
class OptimizerParamGroup;
}

namespace gradsum {

// Names the state of LibTorch optimizers: their groups, the groups' options and the state of each
// parameter. LibTorch's own serialization writes pickles, which must not cross the network.
class OptimizerFields {
 public:
  OptimizerFields(const torch::nn::Module& model, const std::vector<ParamStateType>& own_types);

  // Throws if the optimizer can't be stepped on a given gradient, or has a foreign parameter.
  void Check(const torch::optim::Optimizer& optimizer) const;

  // Throws for state that it can't cover.
  void Add(StateCodec& fields, torch::optim::Optimizer& optimizer) const;

 private:
  std::vector<std::string> NamesIn(const torch::optim::OptimizerParamGroup& group) const;
  void AddGroup(StateCodec& fields, torch::optim::Optimizer& optimizer, size_t index) const;
  void AddState(StateCodec& fields, torch::optim::Optimizer& optimizer, void* key) const;

  // The model's parameters, each under its first name.
  std::map<std::string, at::Tensor> parameters_;
  // By the key that Optimizer::state() uses.
  std::map<const void*, std::string> names_;
  // By the name that is stored.
  std::map<std::string, ParamStateType> types_;
};

// Of the first group. A home-made optimizer's options need not have one.
std::optional<double> LearningRateOf(const torch::optim::Optimizer& optimizer);

}  // namespace gradsum
