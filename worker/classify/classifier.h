#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

namespace gradsum {

class Classifier : public torch::nn::Module {
 public:
  // From floats of shape [image, channel, height, width] to logits of shape [image, class].
  virtual at::Tensor Forward(const at::Tensor& images) = 0;
};

}  // namespace gradsum
