#include "tests/end_to_end/problems/models.h"

#include <cmath>

#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/module.h>

#include "tests/end_to_end/problems/datasets.h"

namespace gradsum::test {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::nn::Module;

constexpr int64_t kWidth = 6;

at::Tensor Random(at::IntArrayRef shape) { return torch::randn(shape) / 2; }

struct Layer {
  at::Tensor weight;
  at::Tensor bias;

  at::Tensor operator()(const at::Tensor& input) const { return at::linear(input, weight, bias); }
};

Layer AddLayer(Module& parent, const std::string& name, const at::Tensor& weight) {
  const auto child = parent.register_module(name, std::make_shared<Module>());
  return {child->register_parameter("weight", weight),
          child->register_parameter("bias", Random({weight.size(0)}))};
}

class Tagger : public Module {
 public:
  Tagger()
      : embedding_(register_parameter("embedding", Random({kVocabulary, kWidth}))),
        frozen_(register_parameter("frozen", Random({kWidth, kFeatures}), false)),
        temperature_(register_parameter("temperature", torch::full({}, 1.5))),
        hidden_(AddLayer(*this, "hidden", Random({kWidth, kWidth}))),
        tags_(AddLayer(*this, "tags", embedding_)),
        size_(AddLayer(*this, "size", Random({1, kWidth}))),
        heat_(AddLayer(*this, "heat", Random({1, kWidth}))),
        rare_(AddLayer(*this, "rare", Random({1, kWidth}))) {
    AddLayer(*this, "unused", Random({2, kWidth}));
  }

  TaggerOutputs Forward(const Fields& batch) const {
    const at::Tensor context = at::linear(batch.at("features"), frozen_).unsqueeze(1);
    const at::Tensor tokens =
        hidden_(at::embedding(embedding_, batch.at("tokens")) + context).tanh();
    const at::Tensor state = tokens.mean(1);
    const at::Tensor rare_state = state.index({batch.at("rare")});
    return {.logits = tags_(tokens).flatten(0, 1) * temperature_,
            .state = state,
            // Centred, so that the samples of a batch fall on both sides of zero.
            .size = (size_(state) - size_.bias.detach()).squeeze(1),
            .heat = heat_(state).squeeze(1),
            .rare = rare_state.size(0) > 0 ? rare_(rare_state).squeeze(1) : at::Tensor()};
  }

 private:
  at::Tensor embedding_;
  at::Tensor frozen_;
  at::Tensor temperature_;
  Layer hidden_;
  Layer tags_;
  Layer size_;
  Layer heat_;
  Layer rare_;
};

// As torch.utils.checkpoint with use_reentrant=True: the outer graph doesn't show the layer's
// parameters, and each use accumulates into them from a backward pass of its own.
struct Recompute : torch::autograd::Function<Recompute> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const Layer& layer) {
    context->save_for_backward({input});
    context->saved_data["weight"] = layer.weight;
    context->saved_data["bias"] = layer.bias;
    return layer(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::AutoGradMode record(true);
    const Layer layer{context->saved_data["weight"].toTensor(),
                      context->saved_data["bias"].toTensor()};
    const at::Tensor input = context->get_saved_variables()[0].detach().requires_grad_();
    layer(input).backward(gradients[0]);
    return {input.grad(), at::Tensor()};
  }
};

class Regression : public Module {
 public:
  explicit Regression(const Knobs& knobs)
      : knobs_(knobs),
        input_(AddLayer(*this, "input", Random({kWidth, kFeatures}))),
        shared_(AddLayer(*this, "shared", Random({kWidth, kWidth}))),
        head_(AddLayer(*this, "head", Random({1, kWidth}))),
        table_(register_parameter("table", Random({knobs.table_size}))),
        gain_(register_parameter("gain", torch::full({}, 0.5))),
        forward_count_(register_buffer("forward_count", torch::zeros({}, at::kLong))),
        first_index_(register_buffer("first_index", torch::full({}, -1, at::kLong))) {}

  at::Tensor Forward(const Fields& batch) {
    const bool reentrant = knobs_.reentrant_after != kNever &&
                           forward_count_.item<int64_t>() >= knobs_.reentrant_after;
    if (is_training()) {
      forward_count_.add_(1);
      if (knobs_.remember_first_index != 0) first_index_.copy_(batch.at("index")[0]);
    }
    at::Tensor state = input_(batch.at("features")).tanh();
    for (int use = 0; use < 2; ++use) {
      state = (reentrant ? Recompute::apply(state, shared_) : shared_(state)).tanh();
    }
    // Each element of the table gets a gradient of its own, so a misplaced chunk shows.
    const at::Tensor ramp = torch::linspace(-1, 1, table_.numel(), table_.options());
    const at::Tensor offset = (table_ * ramp).sum() / std::sqrt(table_.numel());
    // The square root is finite at 0, but its slope is not.
    const at::Tensor gain = (gain_.exp() * batch.at("healthy")).sqrt();
    return head_(state).squeeze(1) + offset + gain + forward_count_.cos() / 10;
  }

 private:
  Knobs knobs_;
  Layer input_;
  Layer shared_;
  Layer head_;
  at::Tensor table_;
  at::Tensor gain_;
  at::Tensor forward_count_;
  at::Tensor first_index_;
};

}  // namespace

std::shared_ptr<Module> TaggerModel() { return std::make_shared<Tagger>(); }

TaggerOutputs RunTagger(Module& model, const Fields& batch) {
  return dynamic_cast<Tagger&>(model).Forward(batch);
}

std::shared_ptr<Module> RegressionModel(const Knobs& knobs) {
  return std::make_shared<Regression>(knobs);
}

at::Tensor RunRegression(Module& model, const Fields& batch) {
  return dynamic_cast<Regression&>(model).Forward(batch);
}

}  // namespace gradsum::test
