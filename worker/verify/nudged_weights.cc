#include "worker/verify/nudged_weights.h"

#include <cmath>
#include <utility>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>

#include "common/tensor/guard.h"

namespace gradsum {
namespace {

bool IsFlat(const at::Tensor& weight) {
  constexpr double kWidestRange = 0.02;
  return weight.numel() > 1 && weight.max().sub(weight.min()).item<double>() < kWidestRange;
}

// About what a layer of this shape usually starts with.
double NoiseScale(const at::Tensor& weight) {
  if (weight.dim() == 1) return 0.1;
  return std::sqrt(static_cast<double>(weight.size(0)) / static_cast<double>(weight.numel()));
}

}  // namespace

void WithFlatWeightsNudged(const std::vector<at::Tensor>& parameters,
                           const std::function<void()>& body) {
  // Each with a copy on the host. All are saved first, as two may share their memory.
  std::vector<std::pair<at::Tensor, at::Tensor>> flat;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor weight = parameter.detach();
    if (!IsFlat(weight)) continue;
    flat.emplace_back(
        weight, weight.to(at::kCPU, weight.scalar_type(), /*non_blocking=*/false, /*copy=*/true));
  }
  const absl::Status status = Guard([&] {
    const at::Generator generator = at::detail::createCPUGenerator();
    for (const auto& [weight, saved] : flat) {
      weight.copy_(at::randn(saved.sizes(), generator).mul_(NoiseScale(saved)).add_(saved));
    }
    body();
  });
  for (const auto& [weight, saved] : flat) weight.copy_(saved);
  ThrowIfError(status);
}

}  // namespace gradsum
