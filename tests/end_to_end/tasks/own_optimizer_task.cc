#include <memory>

#include "tests/end_to_end/problems/own_recipe.h"
#include "tests/end_to_end/tasks/tasks.h"
#include "worker/task/task.h"

namespace gradsum::test {
namespace {

class StampedData final : public Dataset {
  int64_t Size() const override { return own_recipe::kSamples; }
  Sample Get(int64_t index, uint64_t /*seed*/) const override {
    return {{"x", own_recipe::Input(index)},
            {"loaded_for", at::scalar_tensor(progress().steps_done)}};
  }
};

class OwnOptimizerTask final : public Task {
 public:
  explicit OwnOptimizerTask(bool names_velocity) : names_velocity_(names_velocity) {}

  std::shared_ptr<torch::nn::Module> Model() override { return own_recipe::Model(); }
  std::unique_ptr<Dataset> Data(Split /*split*/) override {
    return std::make_unique<StampedData>();
  }

  Output Step(torch::nn::Module& model, const Batch& batch) override {
    return {.losses = {{"error", Mean::Of(own_recipe::Errors(model, batch["x"]))}},
            .metrics = {{"loaded_for", Mean::Of(batch["loaded_for"])}}};
  }

  UpdateConfig ConfigureUpdate(torch::nn::Module& model) override {
    const auto own = std::make_shared<own_recipe::Optimizers>(model);
    UpdateConfig config = {.optimizers = {own->of_weight, own->of_bias}};
    config.before_update = [&model] {
      model.parameters()[1].grad().div_(1 + progress().steps_done % 2);
    };
    config.after_update = [own, &model] {
      own->decay.step();
      model.parameters()[0].clamp_(-own_recipe::kWeightLimit, own_recipe::kWeightLimit);
    };
    config.after_evaluation = [own, this](const RecordValues& results) {
      own->plateau.step(static_cast<float>(results.at("loss")));
      if (++evaluations_ == own_recipe::kEvaluations) stop();
    };
    config.checkpointed = [own, this](StateFields& fields) {
      fields.Add("decay", own->decay);
      fields.Add("plateau", own->plateau);
      fields.Add("evaluations", evaluations_);
    };
    if (names_velocity_) {
      config.param_states = {ParamStateType::Of<own_recipe::Velocity>(
          [](auto& fields, auto& velocity) { fields.Add("value", velocity.value); })};
    }
    return config;
  }

 private:
  bool names_velocity_;
  int evaluations_ = 0;
};

}  // namespace

void AddOwnOptimizerTasks(TaskRegistry& tasks) {
  tasks.Add("own_optimizer",
            [](const TaskArgs&) { return std::make_unique<OwnOptimizerTask>(true); });
  tasks.Add("unnamed_state",
            [](const TaskArgs&) { return std::make_unique<OwnOptimizerTask>(false); });
}

}  // namespace gradsum::test
