#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include <ATen/core/Tensor.h>

namespace torch::nn {
class Module;
}

namespace gradsum::test {

inline constexpr int64_t kNormedSamples = 10;

// A BatchNorm2d, then a BatchNorm1d with no momentum, which sees one value per sample and channel.
std::shared_ptr<torch::nn::Module> NormedModel();

at::Tensor NormedInput(int64_t index);

// Each sample's error. `between` is called between the two BatchNorm layers.
at::Tensor NormedErrors(
    torch::nn::Module& model, const at::Tensor& inputs,
    const std::function<void()>& between = [] {});

}  // namespace gradsum::test
