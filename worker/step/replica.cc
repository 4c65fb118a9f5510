#include "worker/step/replica.h"

#include <algorithm>
#include <map>
#include <string>

#include "common/base/input_error.h"
#include "common/tensor/dtype.h"
#include "worker/step/overlap.h"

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

Replica::Replica(const std::vector<Workload::Entry>& state) {
  for (const auto& [name, tensor, is_buffer] : state) {
    if (is_buffer) List(name, tensor, *schema_.mutable_kept(), kept_);
  }
  schema_.set_buffers(schema_.kept_size());
  for (const auto& [name, tensor, is_buffer] : state) {
    names_.emplace(tensor.unsafeGetTensorImpl(), name);
    if (is_buffer) continue;
    if (tensor.requires_grad()) {
      List(name, tensor, *schema_.mutable_parameters(), parameters_);
    } else {
      List(name, tensor, *schema_.mutable_kept(), kept_);
    }
  }
  CheckNoOverlap(state);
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
