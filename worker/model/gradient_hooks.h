#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace gradsum {

// Calls back, with a parameter's index, each time backward has added to its gradient. The call
// comes on autograd's thread, which on a GPU is not the one that called backward.
class GradientHooks {
 public:
  GradientHooks(const std::vector<at::Tensor>& parameters, std::function<void(int)> on_gradient);
  ~GradientHooks();

 private:
  struct Installed;

  const std::function<void(int)> on_gradient_;
  std::vector<Installed> installed_;
};

// The parameters that backward from `value` would give a gradient. An embedding's weight is
// replaced by zeros that lead to it as the looked-up rows do, so its gradient stays sparse.
std::vector<at::Tensor> ParametersBehind(const at::Tensor& value);

// Names the operations on single numbers by which `value` was put together.
std::string ScalarOperationsBehind(const at::Tensor& value);

// The sequence numbers of the nodes that backward from `value`, which may be undefined, would run.
std::set<uint64_t> NodesBehind(const at::Tensor& value);

}  // namespace gradsum
