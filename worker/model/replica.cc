#include "worker/model/replica.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include "common/base/input_error.h"
#include "common/config/consistency.h"
#include "common/tensor/dtype.h"
#include "worker/model/aliasing.h"

namespace gradsum {
namespace {

using Specs = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

v1::TensorSpec SpecOf(const Workload::Entry& entry) {
  const at::Tensor& tensor = entry.tensor;
  const v1::Dtype dtype = ToDtype(tensor.scalar_type());
  if (dtype == v1::DTYPE_UNSPECIFIED || tensor.layout() != at::kStrided) {
    throw InputError("the model's \"" + entry.name + "\" is a " + tensor.toString() +
                     ", which checkpoints can't hold. If it is a constant, make it a buffer with "
                     "persistent=False. Otherwise make it dense, and float32 or complex64");
  }
  v1::TensorSpec spec;
  spec.add_names(entry.name);
  spec.mutable_shape()->Assign(tensor.sizes().begin(), tensor.sizes().end());
  spec.set_dtype(dtype);
  return spec;
}

void CheckTrainable(const Workload::Entry& entry) {
  if (entry.tensor.is_complex()) {
    throw InputError("the parameter \"" + entry.name +
                     "\" is complex, but the servers train real "
                     "numbers. Keep torch.view_as_real of it as the parameter, and take "
                     "torch.view_as_complex in forward");
  }
  if (entry.tensor.scalar_type() == at::kDouble) {
    throw InputError("the parameter \"" + entry.name +
                     "\" is float64, but the servers train in "
                     "float32. Make it float32, and call .double() on it in forward if the "
                     "arithmetic needs that. Keep a large constant offset in a buffer");
  }
}

// Lists a tensor. If the tensor is listed already, adds only the entry's name.
void List(const Workload::Entry& entry, Specs& specs, std::vector<at::Tensor>& tensors) {
  const auto same =
      std::ranges::find_if(tensors, [&](const auto& t) { return t.is_same(entry.tensor); });
  if (same != tensors.end()) {
    specs.Mutable(static_cast<int>(same - tensors.begin()))->add_names(entry.name);
    return;
  }
  *specs.Add() = SpecOf(entry);
  tensors.push_back(entry.tensor);
}

}  // namespace

Replica::Replica(const std::vector<Workload::Entry>& state, const v1::Job& job) {
  const std::set<std::string> unfrozen(job.unfrozen().begin(), job.unfrozen().end());
  for (const Workload::Entry& entry : state) {
    if (entry.is_buffer) List(entry, *schema_.mutable_untrained(), untrained_);
  }
  buffers_ = schema_.untrained_size();
  for (const Workload::Entry& entry : state) {
    names_.emplace(entry.tensor.unsafeGetTensorImpl(), entry.name);
    if (entry.is_buffer) continue;
    const bool trained = entry.tensor.requires_grad();
    if (trained || unfrozen.contains(NameOf(entry.tensor))) CheckTrainable(entry);
    if (entry.remote ||
        (trained && entry.is_sparse && !HasLocalSteps(job) && entry.tensor.numel() > 0)) {
      ListTable(entry);
    } else if (trained || unfrozen.contains(NameOf(entry.tensor))) {
      List(entry, *schema_.mutable_parameters(), parameters_);
    } else {
      List(entry, *schema_.mutable_untrained(), untrained_);
    }
  }
  CheckNoOverlap(state);
}

std::vector<at::Tensor> Replica::trained() const {
  std::vector<at::Tensor> trained = parameters_;
  for (int i = 0; i < schema_.tables_size(); ++i) {
    if (!schema_.tables(i).frozen()) trained.push_back(tables_[i].tensor);
  }
  return trained;
}

void Replica::ListTable(const Workload::Entry& entry) {
  for (int i = 0; i < schema_.tables_size(); ++i) {
    if (!tables_[i].tensor.is_same(entry.tensor)) continue;
    return schema_.mutable_tables(i)->mutable_tensor()->add_names(entry.name);
  }
  tables_.push_back(entry);
  v1::Table& table = *schema_.add_tables();
  *table.mutable_tensor() = SpecOf(entry);
  if (!entry.remote) return;
  const StartingRows& start = entry.remote->start();
  table.mutable_tensor()->clear_shape();
  table.mutable_tensor()->add_shape(entry.remote->rows());
  table.mutable_tensor()->add_shape(start.width);
  table.set_remote(true);
  table.set_frozen(!entry.tensor.requires_grad());
  table.set_seed(start.seed);
  table.set_std(start.std);
  table.set_padding_row(start.padding_row);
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

std::string Replica::NameOf(const at::Tensor& tensor) const {
  const auto found = names_.find(tensor.unsafeGetTensorImpl());
  return found == names_.end() ? "" : found->second;
}

}  // namespace gradsum
