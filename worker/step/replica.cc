#include "worker/step/replica.h"

#include <algorithm>
#include <map>
#include <string>

#include <torch/nn/module.h>

#include "common/base/input_error.h"
#include "common/tensor/dtype.h"

namespace gradsum {
namespace {

using Specs = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

// Lists a tensor, or for one that is listed already, its further name.
void List(const std::string& name, const at::Tensor& tensor, Specs& specs,
          std::vector<at::Tensor>& tensors) {
  const auto same = std::ranges::find_if(tensors, [&](const auto& t) { return t.is_same(tensor); });
  if (same != tensors.end()) {
    specs.Mutable(static_cast<int>(same - tensors.begin()))->add_names(name);
    return;
  }
  const v1::Dtype dtype = ToDtype(tensor.scalar_type());
  if (dtype == v1::DTYPE_UNSPECIFIED || tensor.layout() != at::kStrided) {
    throw InputError("the model's \"" + name + "\" is a " + tensor.toString() +
                     "; only dense tensors of real, integer or bool types can be stored");
  }
  v1::TensorSpec& spec = *specs.Add();
  spec.add_names(name);
  spec.mutable_shape()->Assign(tensor.sizes().begin(), tensor.sizes().end());
  spec.set_dtype(dtype);
  tensors.push_back(tensor);
}

}  // namespace

Replica::Replica(std::shared_ptr<torch::nn::Module> model, c10::Device device)
    : model_(std::move(model)) {
  if (!model_) throw InputError("the task's Model() returned nothing");
  model_->to(device);
  for (const auto& buffer : model_->named_buffers()) {
    List(buffer.key(), buffer.value(), *schema_.mutable_kept(), kept_);
  }
  schema_.set_buffers(schema_.kept_size());
  for (const auto& parameter : model_->named_parameters()) {
    if (parameter->requires_grad()) {
      List(parameter.key(), parameter.value(), *schema_.mutable_parameters(), parameters_);
    } else {
      List(parameter.key(), parameter.value(), *schema_.mutable_kept(), kept_);
    }
  }

  const auto modules = model_->modules();
  const bool all_eval = std::ranges::none_of(modules, &torch::nn::Module::is_training);
  for (const auto& module : modules) modes_.emplace_back(module, all_eval || module->is_training());
  model_->eval();
}

void Replica::Reorder(const Specs& specs) {
  std::map<std::string, at::Tensor> by_name;
  for (int i = 0; i < schema_.parameters_size(); ++i) {
    by_name[schema_.parameters(i).names(0)] = parameters_[i];
  }
  parameters_.clear();
  for (const v1::TensorSpec& spec : specs) parameters_.push_back(by_name.at(spec.names(0)));
  *schema_.mutable_parameters() = specs;
}

void Replica::SetTraining(bool training) {
  if (std::exchange(training_, training) == training) return;
  if (!training) return model_->eval();
  for (const auto& [module, mode] : modes_) module->train(mode);
}

}  // namespace gradsum
