#include "worker/model/aliasing.h"

#include <algorithm>
#include <cstdint>

#include <ATen/ops/zeros.h>

#include "common/base/input_error.h"

namespace gradsum {
namespace {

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

}  // namespace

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

}  // namespace gradsum
