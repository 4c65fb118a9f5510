#pragma once

#include <functional>
#include <list>

#include <torch/library.h>

namespace gradsum {

// Has `add_kernels` replace composite operators on every kind of device, for as long as the result
// lives. A kernel for a backend takes precedence over a composite, and leaves it intact. The keys
// without autograd are for calls under inference_mode.
inline std::list<torch::Library> OverrideComposites(
    const std::function<void(torch::Library&)>& add_kernels) {
  using enum c10::DispatchKey;
  std::list<torch::Library> libraries;
  for (const c10::DispatchKey key :
       {AutogradCPU, AutogradCUDA, AutogradPrivateUse1, CPU, CUDA, PrivateUse1}) {
    add_kernels(libraries.emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__));
  }
  return libraries;
}

}  // namespace gradsum
