#include "worker/classify/models.h"

#include <span>
#include <string>

#include <ATen/ops/max_pool2d.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include "worker/classify/classifier.h"

namespace gradsum {
namespace {

namespace nn = torch::nn;

class Mlp : public Classifier {
 public:
  Mlp(const ImageShape& input, const std::vector<int64_t>& hidden, int64_t classes) {
    int64_t features = input.channels * input.height * input.width;
    for (const int64_t width : hidden) {
      AddLayer(features, width);
      features = width;
    }
    AddLayer(features, classes);
  }

  at::Tensor Forward(const at::Tensor& images) override {
    at::Tensor x = images.flatten(1);
    for (nn::Linear& layer : std::span(layers_).first(layers_.size() - 1)) x = layer(x).relu();
    return layers_.back()(x);
  }

 private:
  void AddLayer(int64_t inputs, int64_t outputs) {
    const std::string name = "fc" + std::to_string(layers_.size() + 1);
    layers_.emplace_back(register_module(name, nn::Linear(inputs, outputs)));
  }

  std::vector<nn::Linear> layers_;
};

class Cnn : public Classifier {
 public:
  Cnn(const ImageShape& input, int64_t classes)
      : conv1_(register_module("conv1", Convolution(input.channels, kChannels1))),
        conv2_(register_module("conv2", Convolution(kChannels1, kChannels2))),
        fc1_(register_module("fc1", nn::Linear(PooledFeatures(input), kHidden))),
        fc2_(register_module("fc2", nn::Linear(kHidden, classes))) {}

  at::Tensor Forward(const at::Tensor& images) override {
    // ReLU commutes with pooling, and has a quarter of the work after it.
    at::Tensor x = Pool(conv1_(images)).relu();
    x = Pool(conv2_(x)).relu();
    return fc2_(fc1_(x.flatten(1)).relu());
  }

 private:
  static constexpr int64_t kChannels1 = 32;
  static constexpr int64_t kChannels2 = 64;
  static constexpr int64_t kHidden = 256;

  static nn::Conv2d Convolution(int64_t inputs, int64_t outputs) {
    return nn::Conv2d(nn::Conv2dOptions(inputs, outputs, /*kernel_size=*/3).padding(1));
  }

  // Rounding up keeps an odd last row or column, and lets the smallest images through.
  static at::Tensor Pool(const at::Tensor& x) {
    return at::max_pool2d(x, /*kernel_size=*/2, /*stride=*/2, /*padding=*/0, /*dilation=*/1,
                          /*ceil_mode=*/true);
  }

  static int64_t PooledFeatures(const ImageShape& input) {
    return kChannels2 * ((input.height + 3) / 4) * ((input.width + 3) / 4);
  }

  nn::Conv2d conv1_;
  nn::Conv2d conv2_;
  nn::Linear fc1_;
  nn::Linear fc2_;
};

}  // namespace

std::shared_ptr<nn::Module> MakeMlp(const ImageShape& input, const std::vector<int64_t>& hidden,
                                    int64_t classes) {
  return std::make_shared<Mlp>(input, hidden, classes);
}

std::shared_ptr<nn::Module> MakeCnn(const ImageShape& input, int64_t classes) {
  return std::make_shared<Cnn>(input, classes);
}

at::Tensor Logits(nn::Module& model, const at::Tensor& images) {
  return dynamic_cast<Classifier&>(model).Forward(images);
}

}  // namespace gradsum
