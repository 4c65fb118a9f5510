#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>

// A loss over all pairs of a batch's samples, with a BatchNorm, a learned scale and a centre.
namespace gradsum::test::neighbours {

inline constexpr int64_t kSamples = 14;

inline at::Tensor Input(int64_t index) { return (torch::arange(4.0) * 2 + index * index).sin(); }

struct Model : torch::nn::Module {
  at::Tensor Embed(const at::Tensor& inputs) const { return inputs.matmul(weight).tanh(); }

  // `prefixes` has the first few numbers of each sample's embedding.
  at::Tensor Loss(const at::Tensor& embeddings, const std::vector<at::Tensor>& prefixes) {
    const at::Tensor centred = norm->forward(embeddings) + embeddings - centre;
    centre.lerp_(embeddings.detach().mean(0), 0.5);
    return (centred.matmul(centred.t()) * scale).logsumexp(1).mean() + at::cat(prefixes).var();
  }

  static std::vector<at::Tensor> Prefixes(const at::Tensor& inputs, const at::Tensor& embeddings) {
    std::vector<at::Tensor> prefixes = embeddings.unbind();
    for (int64_t i = 0; i < inputs.size(0); ++i) {
      prefixes[i] = prefixes[i].narrow(0, 0, inputs[i][0].item<float>() > 0 ? 1 : 2);
    }
    return prefixes;
  }

  at::Tensor weight = register_parameter("weight", torch::arange(12.0).cos().view({4, 3}).clone());
  at::Tensor scale = register_parameter("scale", torch::full({1}, 0.3));
  at::Tensor centre = register_buffer("centre", torch::zeros({3}));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(3));
};

}  // namespace gradsum::test::neighbours
