#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include <torch/nn/module.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>

// Optimizers and schedules that no job file can describe, for a linear model.
namespace gradsum::test::own_recipe {

inline constexpr int64_t kSamples = 12;
inline constexpr double kWeightLimit = 0.2;
// The job stops after this many evaluations.
inline constexpr int kEvaluations = 4;

inline at::Tensor Input(int64_t index) { return (torch::arange(4.0) * 2 + index * index).sin(); }

inline std::shared_ptr<torch::nn::Module> Model() {
  auto model = std::make_shared<torch::nn::Module>("Linear");
  model->register_parameter("weight", torch::linspace(-0.1, 0.1, 4));
  model->register_parameter("bias", torch::zeros({1}));
  return model;
}

inline at::Tensor Errors(torch::nn::Module& model, const at::Tensor& inputs) {
  const auto parameters = model.parameters();
  return (inputs.matmul(parameters[0]) + parameters[1] - inputs.select(1, 0) - 1).square();
}

struct Velocity : torch::optim::OptimizerCloneableParamState<Velocity> {
  at::Tensor value;
};

// A home-made optimizer, with a type of state that gradsum doesn't know.
class HeavyBall : public torch::optim::Optimizer {
 public:
  explicit HeavyBall(std::vector<at::Tensor> parameters)
      : Optimizer(std::move(parameters), std::make_unique<torch::optim::AdamWOptions>(0.02)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    for (const at::Tensor& parameter : param_groups_[0].params()) {
      auto& state = state_[parameter.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<Velocity>();
      at::Tensor& velocity = static_cast<Velocity&>(*state).value;
      velocity = velocity.defined() ? velocity * 0.8 + parameter.grad() : parameter.grad().clone();
      parameter.sub_(velocity, param_groups_[0].options().get_lr());
    }
    return {};
  }
};

struct Optimizers {
  explicit Optimizers(torch::nn::Module& model)
      : of_weight(std::make_shared<torch::optim::AdamW>(
            std::vector{model.parameters()[0]}, torch::optim::AdamWOptions(0.05).eps(1e-5))),
        of_bias(std::make_shared<HeavyBall>(std::vector{model.parameters()[1]})),
        decay(*of_weight, /*step_size=*/4, /*gamma=*/0.5),
        // The loss falls, so every evaluation after the first is a bad one.
        plateau(*of_bias, torch::optim::ReduceLROnPlateauScheduler::max, /*factor=*/0.5,
                /*patience=*/1) {}

  std::shared_ptr<torch::optim::Optimizer> of_weight;
  std::shared_ptr<torch::optim::Optimizer> of_bias;
  torch::optim::StepLR decay;
  torch::optim::ReduceLROnPlateauScheduler plateau;
};

}  // namespace gradsum::test::own_recipe
