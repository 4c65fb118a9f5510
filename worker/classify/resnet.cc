#include <array>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ATen/ops/max_pool2d.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include "worker/classify/classifier.h"
#include "worker/classify/models.h"
#include "worker/classify/rgb_image.h"

namespace gradsum {
namespace {

namespace nn = torch::nn;

constexpr int64_t kStemChannels = 64;

struct ConvShape {
  int64_t outputs = 0;
  int64_t kernel = 1;
  int64_t stride = 1;
};

// The convolutions of a block's main path.
using BlockShape = std::vector<ConvShape>;

BlockShape BasicBlock(int64_t width, int64_t stride) {
  return {{.outputs = width, .kernel = 3, .stride = stride}, {.outputs = width, .kernel = 3}};
}

// The paper has the stride on the first convolution; torchvision has it on the second.
BlockShape Bottleneck(int64_t width, int64_t stride) {
  return {{.outputs = width},
          {.outputs = width, .kernel = 3, .stride = stride},
          {.outputs = 4 * width}};
}

struct Architecture {
  BlockShape (*block)(int64_t width, int64_t stride);
  std::array<int, 4> blocks_per_layer;
};

// Not a module, because torchvision's names make the two layers siblings of others.
struct NormalisedConv {
  NormalisedConv(int64_t inputs, const ConvShape& shape)
      : conv(nn::Conv2dOptions(inputs, shape.outputs, shape.kernel)
                 .stride(shape.stride)
                 .padding(shape.kernel / 2)
                 .bias(false)),
        norm(shape.outputs) {}

  void Register(nn::Module& parent, const std::string& conv_name, const std::string& norm_name) {
    parent.register_module(conv_name, conv);
    parent.register_module(norm_name, norm);
  }

  at::Tensor operator()(const at::Tensor& x) { return norm(conv(x)); }

  nn::Conv2d conv;
  nn::BatchNorm2d norm;
};

std::shared_ptr<nn::Module> AddContainer(nn::Module& parent, const std::string& name) {
  return parent.register_module(name, std::make_shared<nn::Module>());
}

class Block : public nn::Module {
 public:
  Block(int64_t inputs, const BlockShape& shape, int64_t stride) {
    // Built first and registered last, as in torchvision, to draw the same random numbers.
    if (const int64_t outputs = shape.back().outputs; stride != 1 || inputs != outputs) {
      downsample_.emplace(inputs, ConvShape{.outputs = outputs, .stride = stride});
    }
    for (const ConvShape& conv : shape) {
      const std::string number = std::to_string(path_.size() + 1);
      path_.emplace_back(inputs, conv).Register(*this, "conv" + number, "bn" + number);
      inputs = conv.outputs;
    }
    if (downsample_) downsample_->Register(*AddContainer(*this, "downsample"), "0", "1");
  }

  at::Tensor Forward(const at::Tensor& input) {
    at::Tensor x = input;
    for (NormalisedConv& conv : std::span(path_).first(path_.size() - 1)) x = conv(x).relu_();
    x = path_.back()(x);
    return x.add_(downsample_ ? (*downsample_)(input) : input).relu_();
  }

 private:
  std::vector<NormalisedConv> path_;
  std::optional<NormalisedConv> downsample_;
};

class ResNet : public Classifier {
 public:
  ResNet(const Architecture& architecture, int64_t classes)
      : stem_(kRgbChannels, {.outputs = kStemChannels, .kernel = 7, .stride = 2}) {
    stem_.Register(*this, "conv1", "bn1");
    int64_t channels = kStemChannels;
    for (int layer = 0; layer < std::ssize(architecture.blocks_per_layer); ++layer) {
      const auto container = AddContainer(*this, "layer" + std::to_string(layer + 1));
      for (int block = 0; block < architecture.blocks_per_layer[layer]; ++block) {
        const int64_t stride = layer > 0 && block == 0 ? 2 : 1;
        const BlockShape shape = architecture.block(kStemChannels << layer, stride);
        blocks_.push_back(container->register_module(
            std::to_string(block), std::make_shared<Block>(channels, shape, stride)));
        channels = shape.back().outputs;
      }
    }
    fc_ = register_module("fc", nn::Linear(channels, classes));
    InitialiseConvolutions();
  }

  at::Tensor Forward(const at::Tensor& images) override {
    at::Tensor x =
        at::max_pool2d(stem_(images).relu_(), /*kernel_size=*/3, /*stride=*/2, /*padding=*/1);
    for (const auto& block : blocks_) x = block->Forward(x);
    return fc_(x.mean({2, 3}));
  }

 private:
  void InitialiseConvolutions() {
    for (const auto& layer : modules(/*include_self=*/false)) {
      if (const auto* conv = layer->as<nn::Conv2d>()) {
        nn::init::kaiming_normal_(conv->weight, /*a=*/0, torch::kFanOut, torch::kReLU);
      }
    }
  }

  NormalisedConv stem_;
  std::vector<std::shared_ptr<Block>> blocks_;
  nn::Linear fc_ = nullptr;
};

}  // namespace

std::shared_ptr<nn::Module> MakeResNet(int depth, int64_t classes) {
  const std::map<int, Architecture> by_depth = {{18, {BasicBlock, {2, 2, 2, 2}}},
                                                {34, {BasicBlock, {3, 4, 6, 3}}},
                                                {50, {Bottleneck, {3, 4, 6, 3}}}};
  return std::make_shared<ResNet>(by_depth.at(depth), classes);
}

}  // namespace gradsum
