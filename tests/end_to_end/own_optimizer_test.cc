#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/problems/own_recipe.h"

namespace gradsum::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr int64_t kBatchSize = 4;

Job OwnJob(int64_t epochs, const char* task = "own_optimizer") {
  return {
      .task = task, .batch_size = kBatchSize, .epochs = epochs, .optimizer = {}, .schedule = {}};
}

// The task's recipe as a plain LibTorch loop, up to where the task stops.
Results PlainLoop() {
  const auto model = own_recipe::Model();
  const std::vector<at::Tensor> parameters = model->parameters();
  own_recipe::Optimizers own(*model);
  std::vector<at::Tensor> rows(own_recipe::kSamples);
  for (int64_t i = 0; i < own_recipe::kSamples; ++i) rows[i] = own_recipe::Input(i);
  const at::Tensor inputs = at::stack(rows);

  Results results;
  int steps = 0;
  for (int epoch = 0; epoch < own_recipe::kEvaluations; ++epoch) {
    for (const at::Tensor& batch : inputs.split(kBatchSize)) {
      model->zero_grad();
      const at::Tensor loss = own_recipe::Errors(*model, batch).mean();
      loss.backward();
      results.records.push_back({"train",
                                 {{"step", steps + 1},
                                  {"loss", loss.item<double>()},
                                  {"lr", own.of_weight->param_groups()[0].options().get_lr()},
                                  {"metric/loaded_for", steps}}});
      const torch::NoGradGuard no_grad;
      parameters[1].grad().div_(1 + steps++ % 2);
      own.of_weight->step();
      own.of_bias->step();
      own.decay.step();
      parameters[0].clamp_(-own_recipe::kWeightLimit, own_recipe::kWeightLimit);
    }
    const auto loss = own_recipe::Errors(*model, inputs).mean().item<float>();
    results.records.push_back({"eval", {{"step", steps}, {"loss", loss}}});
    own.plateau.step(loss);
  }
  for (const auto& item : model->named_parameters()) {
    const float* values = item.value().const_data_ptr<float>();
    results.weights[item.key()] = {.dtype = "F32",
                                   .shape = item.value().sizes().vec(),
                                   .values = {values, values + item.value().numel()}};
  }
  return results;
}

TEST(OwnOptimizerTest, MatchesAPlainLoopUntilAHookStopsTheJob) {
  Testbed bed;
  EXPECT_TRUE(EqualToRounding(bed.Train(OwnJob(9), {.workers = 2, .shards = 2}), PlainLoop()));
}

TEST(OwnOptimizerTest, ResumesOptimizersSchedulesAndCountersOnAnotherLayout) {
  Testbed bed;
  bed.Train(OwnJob(2), {});
  EXPECT_TRUE(EqualToRounding(bed.Train(OwnJob(9), {.devices = 2}), PlainLoop()));
}

TEST(OwnOptimizerTest, StateOfAnUnknownTypeIsAnErrorThatSaysHowToNameIt) {
  Testbed bed;
  Process& train = bed.StartTrain(OwnJob(9, "unnamed_state"), Layout());
  EXPECT_EQ(train.Wait(), 2);
  EXPECT_THAT(train.Stderr(), AllOf(HasSubstr("Velocity"), HasSubstr("param_states")));
}

}  // namespace
}  // namespace gradsum::test
