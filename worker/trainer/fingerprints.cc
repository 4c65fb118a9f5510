#include "worker/trainer/fingerprints.h"

#include <cmath>

#include <ATen/ops/stack.h>

#include "common/tensor/real.h"

namespace gradsum {

v1::Fingerprint FingerprintOf(const std::vector<at::Tensor>& tensors, c10::Device device) {
  v1::Fingerprint fingerprint;
  std::vector<at::Tensor> figures;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    at::Tensor real = AsReal(tensor.detach());
    real = real.to(c10::promoteTypes(real.scalar_type(), at::kFloat));
    figures.push_back(real.sum().to(device, at::kDouble));
    figures.push_back(real.norm().to(device, at::kDouble));
  }
  const at::Tensor all = figures.empty() ? at::Tensor() : at::stack(figures).cpu();
  for (int64_t next = 0; const at::Tensor& tensor : tensors) {
    fingerprint.add_sums(tensor.defined() ? all.const_data_ptr<double>()[next++] : 0);
    fingerprint.add_norms(tensor.defined() ? all.const_data_ptr<double>()[next++] : 0);
  }
  return fingerprint;
}

void AddCombined(const v1::Fingerprint& parts, v1::Fingerprint& fingerprint) {
  double sum = 0;
  double norm = 0;
  for (int i = 0; i < parts.sums_size(); ++i) {
    // An infinite best loss so far must not hide the rest.
    if (!std::isfinite(parts.norms(i))) continue;
    sum += parts.sums(i);
    norm = std::hypot(norm, parts.norms(i));
  }
  fingerprint.add_sums(sum);
  fingerprint.add_norms(norm);
}

}  // namespace gradsum
