#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

// Arithmetic on a model's gradients, any of which may be undefined. None of it waits for a GPU.

namespace gradsum {

// `values` with the type and the strides of `like`. It is copied only if it has others.
at::Tensor InLayoutOf(const at::Tensor& like, const at::Tensor& values);

// Autograd may give two parameters one gradient's memory, as for a.view(...) + b.view(...). This
// gives each its own, and makes it dense, so that it can be added to and scaled in place.
void SeparateGradients(const std::vector<at::Tensor>& parameters);

// Lends out parts of an array that the next step overwrites. An optimizer may keep a gradient, as
// it can on one device, so a part that is still in use at the end gets memory of its own.
class Loans {
 public:
  // `part` is contiguous.
  at::Tensor Lend(const at::Tensor& part);
  void End();

 private:
  std::vector<c10::Storage> lent_;
};

// The L2 norm of them all, as one float64. Undefined if all of them are.
at::Tensor TotalNorm(const std::vector<at::Tensor>& gradients);

// As torch.nn.utils.clip_grad_norm_, with a norm that is known, or else with their own.
void Clip(const std::vector<at::Tensor>& gradients, double max_norm, double norm);
void Clip(const std::vector<at::Tensor>& gradients, double max_norm);

}  // namespace gradsum
