#include <vector>

#include <gtest/gtest.h>

#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/problems/neighbours.h"

namespace gradsum::test {
namespace {

constexpr int64_t kBatchSize = 8;
constexpr int64_t kEpochs = 3;

Results PlainLoop() {
  neighbours::Model model;
  std::vector<at::Tensor> rows(neighbours::kSamples);
  for (int64_t i = 0; i < neighbours::kSamples; ++i) rows[i] = neighbours::Input(i);
  Results results;
  for (int64_t epoch = 0; epoch < kEpochs; ++epoch) {
    for (const at::Tensor& batch : at::stack(rows).split(kBatchSize)) {
      model.zero_grad();
      const at::Tensor embeddings = model.Embed(batch);
      const at::Tensor loss =
          model.Loss(embeddings, neighbours::Model::Prefixes(batch, embeddings));
      loss.backward();
      results.records.push_back({"train", {{"loss", loss.item<double>()}}});
      const torch::NoGradGuard no_grad;
      for (const at::Tensor& parameter : model.parameters()) parameter.sub_(parameter.grad(), 0.05);
    }
  }
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) {
      const at::Tensor numbers = item.value().to(at::kFloat);
      const float* values = numbers.const_data_ptr<float>();
      results.weights[item.key()] = {.dtype = item.value().is_floating_point() ? "F32" : "I64",
                                     .shape = numbers.sizes().vec(),
                                     .values = {values, values + numbers.numel()}};
    }
  }
  return results;
}

TEST(BatchLossTest, MatchesAPlainLoopInOnePassOrInGroups) {
  for (const char* more : {"", "group_size: 2\n"}) {
    SCOPED_TRACE(more);
    const Job job = {.task = "neighbours",
                     .batch_size = kBatchSize,
                     .epochs = kEpochs,
                     .optimizer = {{"name", "sgd"}, {"lr", "0.05"}},
                     .more = more};
    Testbed bed;
    EXPECT_TRUE(EqualToRounding(bed.Train(job, {.workers = 2, .shards = 2}), PlainLoop()));
  }
}

}  // namespace
}  // namespace gradsum::test
