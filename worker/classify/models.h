#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "worker/classify/rgb_image.h"

// Module's header is slow to compile, so only the models include it.
namespace torch::nn {
class Module;
}

namespace gradsum {

// docs/classify.md has the same models in PyTorch. Users' saved weights rely on the layers' names.
std::shared_ptr<torch::nn::Module> MakeMlp(const ImageShape& input,
                                           const std::vector<int64_t>& hidden, int64_t classes);
std::shared_ptr<torch::nn::Module> MakeCnn(const ImageShape& input, int64_t classes);
// torchvision's model of that depth (18, 34 or 50), with its names and its initial weights for a
// given seed. It takes 3 channels.
std::shared_ptr<torch::nn::Module> MakeResNet(int depth, int64_t classes);

// Runs one of these models on floats of shape [image, channel, height, width].
at::Tensor Logits(torch::nn::Module& model, const at::Tensor& images);

}  // namespace gradsum
