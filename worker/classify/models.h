#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "worker/classify/labelled_images.h"

// Module's header is slow to compile, so only the models include it.
namespace torch::nn {
class Module;
}

namespace gradsum {

// docs/classify.md has the same models in PyTorch. Users' saved weights rely on the layers' names.
std::shared_ptr<torch::nn::Module> MakeMlp(const ImageShape& input,
                                           const std::vector<int64_t>& hidden, int64_t classes);
std::shared_ptr<torch::nn::Module> MakeCnn(const ImageShape& input, int64_t classes);

// Runs one of these models, or a ResNet, on floats of shape [image, channel, height, width].
at::Tensor Logits(torch::nn::Module& model, const at::Tensor& images);

}  // namespace gradsum
