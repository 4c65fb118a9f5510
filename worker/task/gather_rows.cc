#include "worker/task/gather_rows.h"

#include <cstdint>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

namespace gradsum {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// For floats on a CPU.
struct Gather : torch::autograd::Function<Gather> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& places) {
    // Zeros in place of no gradient would count as touching the rows.
    context->set_materialize_grads(false);
    context->save_for_backward({places});
    context->saved_data["rows"] = rows.size(0);
    return at::embedding(rows, places);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(2);
    const at::Tensor places = context->get_saved_variables()[0].flatten().contiguous();
    const int64_t width = gradients[0].size(-1);
    // A gradient's memory need not hold its values: it may be broadcast, or lazily zero or negated.
    const at::Tensor parts = at::empty(gradients[0].sizes(), at::kFloat).copy_(gradients[0]);
    const at::Tensor sums = at::zeros({context->saved_data["rows"].toInt(), width}, at::kFloat);
    // Under create_graph, the sum must be differentiable.
    if (at::GradMode::is_enabled()) {
      return {sums.index_add(0, places, parts.view({-1, width})), at::Tensor()};
    }

    auto* first = sums.mutable_data_ptr<float>();
    const auto* part = parts.const_data_ptr<float>();
    for (const int64_t place : at::IntArrayRef(places.const_data_ptr<int64_t>(), places.numel())) {
      float* sum = first + place * width;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) sum[i] += part[i];
      part += width;
    }
    return {sums, at::Tensor()};
  }
};

}  // namespace

at::Tensor GatherRows(const at::Tensor& rows, const at::Tensor& places) {
  if (!rows.is_cpu() || rows.scalar_type() != at::kFloat || !rows.requires_grad()) {
    return at::embedding(rows, places);
  }
  return Gather::apply(rows, places);
}

}  // namespace gradsum
