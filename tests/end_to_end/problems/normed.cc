#include "tests/end_to_end/problems/normed.h"

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

namespace gradsum::test {
namespace {

namespace nn = torch::nn;

struct Normed : nn::Module {
  nn::BatchNorm2d pixels = register_module("pixels", nn::BatchNorm2d(2));
  nn::Linear mix = register_module("mix", nn::Linear(nn::LinearOptions(8, 3).bias(false)));
  nn::BatchNorm1d features = register_module(
      "features", nn::BatchNorm1d(nn::BatchNormOptions(3).momentum(std::nullopt).eps(0.01)));
};

}  // namespace

std::shared_ptr<nn::Module> NormedModel() { return std::make_shared<Normed>(); }

at::Tensor NormedInput(int64_t index) {
  return at::arange(8, at::kFloat).mul(index + 1).sin().add(index % 3).view({2, 2, 2});
}

at::Tensor NormedErrors(nn::Module& model, const at::Tensor& inputs,
                        const std::function<void()>& between) {
  auto& net = dynamic_cast<Normed&>(model);
  const at::Tensor mixed = net.mix(net.pixels(inputs).tanh().flatten(1));
  between();
  return net.features(mixed).tanh().sub(inputs.flatten(1).narrow(1, 0, 3)).square().sum(1);
}

}  // namespace gradsum::test
