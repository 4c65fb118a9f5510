#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/model.pb.h"

namespace torch::nn {
class Module;
}

namespace gradsum {

// One device's copy of the model, with its tensors listed as the servers know them. Throws.
class Replica {
 public:
  // Moves the model to `device`.
  Replica(std::shared_ptr<torch::nn::Module> model, c10::Device device);

  torch::nn::Module& model() { return *model_; }
  const v1::Schema& schema() const { return schema_; }
  // In the schema's order. A tied tensor is listed once.
  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const std::vector<at::Tensor>& kept() const { return kept_; }

  // Puts the parameters in the order of `specs`, which names the same ones.
  void Reorder(const google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs);

  // In training, submodules that the task left in eval mode stay so, unless all were.
  void SetTraining(bool training);

 private:
  std::shared_ptr<torch::nn::Module> model_;
  // Parents before children, each with its mode in training.
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes_;
  bool training_ = false;
  v1::Schema schema_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> kept_;
};

}  // namespace gradsum
