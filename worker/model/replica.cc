#include "worker/model/replica.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>

#include <ATen/ops/zeros.h>

#include "common/base/input_error.h"
#include "common/config/consistency.h"
#include "common/tensor/dtype.h"

namespace gradsum {
namespace {

using Specs = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

v1::TensorSpec SpecOf(const Workload::Entry& entry) {
  const at::Tensor& tensor = entry.tensor;
  const v1::Dtype dtype = ToDtype(tensor.scalar_type());
  if (dtype == v1::DTYPE_UNSPECIFIED || tensor.layout() != at::kStrided) {
    throw InputError(
        "the model's \"" + entry.name + "\" is a " + tensor.toString() +
        ", which checkpoints can't hold. If it is a constant, make it a buffer with "
        "persistent=False. Otherwise make it dense, and float32, float64 or complex64");
  }
  v1::TensorSpec spec;
  spec.add_names(entry.name);
  spec.mutable_shape()->Assign(tensor.sizes().begin(), tensor.sizes().end());
  spec.set_dtype(dtype);
  return spec;
}

void CheckTableType(const Workload::Entry& entry) {
  if (!entry.tensor.is_complex() && entry.tensor.scalar_type() != at::kDouble) return;
  throw InputError("the table \"" + entry.name + "\" is a " + entry.tensor.toString() +
                   ", but the shards train tables in float32. Give its embedding sparse=False");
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

// The addresses [begin, end) that a tensor's elements lie among.
struct Span {
  const Workload::Entry* entry = nullptr;
  intptr_t begin = 0;
  intptr_t end = 0;
};

Span SpanOf(const Workload::Entry& entry) {
  const at::Tensor& tensor = entry.tensor;
  int64_t last = 0;
  for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  const auto begin = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
  return {&entry, begin, begin + (last + 1) * tensor.element_size()};
}

// Spans may interleave without sharing a byte, as two halves of a matrix's columns do.
bool Overlap(const Span& first, const Span& second) {
  const at::Tensor marks = at::zeros({std::max(first.end, second.end) - first.begin}, at::kBool);
  const auto marks_of = [&](const Span& span) {
    const at::Tensor& tensor = span.entry->tensor;
    std::vector<int64_t> sizes = tensor.sizes().vec();
    std::vector<int64_t> strides = tensor.strides().vec();
    for (int64_t& stride : strides) stride *= tensor.element_size();
    sizes.push_back(tensor.element_size());
    strides.push_back(1);
    return marks.as_strided(sizes, strides, span.begin - first.begin);
  };
  marks_of(first).fill_(true);
  return marks_of(second).any().item<bool>();
}

// Throws if a trained parameter shares elements with another tensor of the model. The shards would
// update the two apart. One tensor under several names is fine, and so are disjoint views.
void CheckNoOverlap(const std::vector<Workload::Entry>& state) {
  std::vector<Span> spans;
  for (const Workload::Entry& entry : state) {
    if (entry.tensor.numel() > 0) spans.push_back(SpanOf(entry));
  }
  std::ranges::stable_sort(spans, {}, &Span::begin);
  for (size_t i = 0; i < spans.size(); ++i) {
    for (size_t j = i + 1; j < spans.size() && spans[j].begin < spans[i].end; ++j) {
      const Workload::Entry& one = *spans[i].entry;
      const Workload::Entry& other = *spans[j].entry;
      const bool trained = one.tensor.requires_grad() || other.tensor.requires_grad();
      if (!trained || one.tensor.is_same(other.tensor) || !Overlap(spans[i], spans[j])) continue;
      throw InputError("the model's \"" + one.name + "\" and \"" + other.name +
                       "\" are different tensors in the same memory, and training would untie " +
                       "them. To tie them, keep one parameter and take the view in forward, as " +
                       "in F.linear(x, weight.t()); otherwise clone one");
    }
  }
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
    if (entry.remote ||
        (trained && entry.is_sparse && !HasLocalSteps(job) && entry.tensor.numel() > 0)) {
      if (trained) CheckTableType(entry);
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
