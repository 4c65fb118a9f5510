#include <gmock/gmock.h>
#include <torch/nn/module.h>

#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/problems/normed.h"
#include "tests/end_to_end/tasks/tasks.h"

namespace gradsum::test {
namespace {

constexpr double kLr = 0.1;

// Batches of 4, 4 and 2.
Job NormedJob() {
  return {.task = "normed",
          .batch_size = 4,
          .epochs = 1,
          .optimizer = {{"name", "sgd"}, {"lr", std::to_string(kLr)}}};
}

at::Tensor Inputs(int64_t begin, int64_t end) {
  std::vector<at::Tensor> inputs;
  for (int64_t i = begin; i < std::min(end, kNormedSamples); ++i) inputs.push_back(NormedInput(i));
  return at::stack(inputs);
}

Results TrainPlainly(const Job& job) {
  at::manual_seed(job.seed);
  const std::shared_ptr<torch::nn::Module> model = NormedModel();
  Results results;
  for (int64_t begin = 0; begin < kNormedSamples; begin += job.batch_size) {
    model->zero_grad();
    const at::Tensor loss = NormedErrors(*model, Inputs(begin, begin + job.batch_size)).mean();
    loss.backward();
    for (const at::Tensor& weight : model->parameters()) weight.detach().sub_(weight.grad(), kLr);
    results.records.push_back({"train", {{"loss", loss.item<double>()}}});
  }
  model->eval();
  const at::Tensor errors = NormedErrors(*model, Inputs(0, kNormedSamples));
  const at::Tensor ramp = errors.dot(at::arange(1, kNormedSamples + 1, at::kFloat));
  results.records.push_back({"eval", {{"metric/ramp", ramp.item<double>()}}});
  for (const auto& tensors : {model->named_parameters(), model->named_buffers()}) {
    for (const auto& tensor : tensors) {
      const at::Tensor values = tensor->detach().to(at::kDouble);
      const auto* begin = values.const_data_ptr<double>();
      results.weights[tensor.key()] = {tensor->is_floating_point() ? "F32" : "I64",
                                       values.sizes().vec(),
                                       {begin, begin + values.numel()}};
    }
  }
  return results;
}

TEST(BatchNormTest, ACppModelUsesTheWholeBatchsStatisticsWithOneSamplePerDevice) {
  Testbed bed;
  Process& train = bed.StartTrain(NormedJob(), Layout{.workers = 2, .devices = 2, .shards = 2});
  ASSERT_EQ(train.Wait(), 0);
  EXPECT_TRUE(EqualToRounding(ReadResults(bed.out()), TrainPlainly(NormedJob())));
  EXPECT_THAT(train.Stderr(), testing::HasSubstr("5 exchanges"));
}

TEST(GpuBatchNormTest, ACppModelUsesTheWholeBatchsStatistics) {
  Testbed bed;
  ASSERT_EQ(bed.StartTrain(NormedJob(), Args{"--gpus", "0,1"}).Wait(), 0);
  EXPECT_TRUE(EqualToRounding(ReadResults(bed.out()), TrainPlainly(NormedJob())));
}

TEST(BatchNormTest, AWorkerThatDiesBetweenTwoLayersChangesNothing) {
  Testbed bed;
  Process& server = bed.StartServer(NormedJob(), {"--min-workers", "2"});
  bed.StartWorker({"--cpus", "2"});
  Process& victim = bed.StartWorker({"--cpus", "1"}, {{kDieBetweenLayers, "1"}});
  ASSERT_EQ(server.Wait(), 0);
  EXPECT_NE(victim.Wait(), 0);
  const Results results = ReadResults(bed.out());
  EXPECT_THAT(results.Column("workers"), testing::ElementsAre(2, 1, 1));
  EXPECT_TRUE(EqualToRounding(results, TrainPlainly(NormedJob())));
}

TEST(BatchNormTest, WorkMovesAwayFromADeviceThatIsShortOfMemory) {
  Job job = NormedJob();
  job.batch_size = kNormedSamples;
  job.args.ballast_mib = 1;
  Testbed bed;
  Process& server = bed.StartServer(job, {"--min-workers", "2"});
  bed.StartWorker({"--cpus", "1"}, {{kMemoryVariable, "2"}});
  bed.StartWorker({"--cpus", "1"});
  ASSERT_EQ(server.Wait(), 0);
  EXPECT_THAT(server.Stderr(), testing::HasSubstr("gets a smaller share"));
  EXPECT_TRUE(EqualToRounding(ReadResults(bed.out()), TrainPlainly(job)));
}

TEST(BatchNormTest, ABatchThatFitsNoOnePassAsksForGroupSize) {
  Testbed bed;
  Process& train = bed.StartTrain(NormedJob(), Args{"--cpus", "1", "--max-samples", "3"});
  EXPECT_EQ(train.Wait(), 1);
  EXPECT_THAT(train.Stderr(), testing::HasSubstr("Set group_size"));
  EXPECT_TRUE(ReadRecords(bed.out()).empty());
}

}  // namespace
}  // namespace gradsum::test
