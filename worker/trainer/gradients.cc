#include "worker/trainer/gradients.h"

#include <map>
#include <unordered_set>

#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>

#include "common/protocol/clipping.h"
#include "common/tensor/real.h"
#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

// A GPU's foreach kernels take one type at a time.
std::map<at::ScalarType, std::vector<at::Tensor>> ByType(const std::vector<at::Tensor>& gradients) {
  std::map<at::ScalarType, std::vector<at::Tensor>> lists;
  for (const at::Tensor& gradient : gradients) {
    if (!gradient.defined()) continue;
    at::Tensor real = AsReal(gradient);
    lists[real.scalar_type()].push_back(std::move(real));
  }
  return lists;
}

// A CPU adds the squares up one after another, and a long sum of floats loses digits.
std::vector<at::Tensor> InShortRuns(const std::vector<at::Tensor>& tensors) {
  constexpr int64_t kRun = 1 << 16;
  std::vector<at::Tensor> runs;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cpu() || tensor.numel() <= kRun || !tensor.is_contiguous()) {
      runs.push_back(tensor);
      continue;
    }
    for (at::Tensor& run : tensor.view({-1}).split(kRun)) runs.push_back(std::move(run));
  }
  return runs;
}

}  // namespace

at::Tensor InLayoutOf(const at::Tensor& like, const at::Tensor& values) {
  const bool same_order =
      like.strides() == values.strides() || (like.is_contiguous() && values.is_contiguous());
  if (same_order && like.dtype() == values.dtype()) return values;
  return at::empty_like(like).copy_(values);
}

void SeparateGradients(const std::vector<at::Tensor>& parameters) {
  std::unordered_set<const c10::StorageImpl*> seen;
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.is_sparse()) gradient = gradient.to_dense();
    if (!seen.insert(gradient.storage().unsafeGetStorageImpl()).second) gradient = gradient.clone();
  }
}

at::Tensor Loans::Lend(const at::Tensor& part) {
  const at::Tensor flat = Wrap(part.data_ptr(), part.numel(), part.scalar_type(), part.device());
  lent_.push_back(flat.storage());
  return flat.view(part.sizes()).detach();
}

void Loans::End() {
  for (const c10::Storage& storage : std::exchange(lent_, {})) {
    if (storage.use_count() == 1) continue;
    const at::Tensor copy =
        Wrap(storage.data(), storage.nbytes(), at::kByte, storage.device()).clone();
    storage.set_data_ptr_noswap(std::move(copy.storage().mutable_data_ptr()));
  }
}

at::Tensor TotalNorm(const std::vector<at::Tensor>& gradients) {
  std::vector<at::Tensor> norms;
  for (const auto& [type, list] : ByType(gradients)) {
    const at::ScalarType wide = c10::promoteTypes(type, at::kFloat);
    norms.push_back(at::stack(at::_foreach_norm(InShortRuns(list), 2, wide)).to(at::kDouble));
  }
  return norms.empty() ? at::Tensor() : at::cat(norms).norm();
}

void Clip(const std::vector<at::Tensor>& gradients, double max_norm, double norm) {
  const double scale = ClipScale(max_norm, norm);
  if (scale == 1) return;
  for (const auto& [type, list] : ByType(gradients)) at::_foreach_mul_(list, scale);
}

void Clip(const std::vector<at::Tensor>& gradients, double max_norm) {
  const at::Tensor norm = max_norm > 0 ? TotalNorm(gradients) : at::Tensor();
  if (!norm.defined()) return;
  const at::Tensor scale = norm.add(kClipEpsilon).reciprocal_().mul_(max_norm).clamp_max_(1);
  for (const auto& [type, list] : ByType(gradients)) at::_foreach_mul_(list, scale.to(type));
}

}  // namespace gradsum
