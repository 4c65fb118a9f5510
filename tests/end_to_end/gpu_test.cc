#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/proc.h"
#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/reference/reference.h"

namespace gradsum::test {
namespace {

// The lines that nvidia-smi prints; none if it is missing or fails.
std::vector<std::string> NvidiaSmi(const Args& flags) {
  Process process(Concat({"nvidia-smi"}, flags), {});
  if (process.Wait() != 0) return {};
  std::istringstream output(process.Stdout());
  std::vector<std::string> lines;
  for (std::string line; std::getline(output, line);) lines.push_back(line);
  return lines;
}

int64_t GpuCount() {
  return std::ranges::count_if(NvidiaSmi({"-L"}),
                               [](const std::string& line) { return line.starts_with("GPU "); });
}

bool HasContextOn(const std::string& gpu, const std::vector<pid_t>& pids) {
  const std::vector<std::string> users =
      NvidiaSmi({"-i", gpu, "--query-compute-apps=pid", "--format=csv,noheader"});
  return std::ranges::any_of(
      pids, [&](pid_t pid) { return std::ranges::count(users, std::to_string(pid)) > 0; });
}

void ExpectTrainedOnGpusAsOnOneDevice(const Testbed& bed, const Job& job) {
  const Results results = ReadResults(bed.out());
  EXPECT_THAT(results.Column("metric/on_gpu"), testing::Each(1));
  EXPECT_TRUE(EqualToRounding(results, TrainOnOneDevice(job)));
}

template <int Gpus>
class GpuFixture : public testing::Test {
 protected:
  void SetUp() override {
    if (const int64_t found = GpuCount(); found < Gpus) {
      GTEST_SKIP() << "needs " << Gpus << " GPU(s), and `nvidia-smi -L` shows " << found;
    }
  }

  Testbed bed_;
};

using GpuTest = GpuFixture<1>;
using GpuPairTest = GpuFixture<2>;

TEST_F(GpuTest, TrainsWithTheEmbeddedServer) {
  ASSERT_EQ(bed_.StartTrain(TaggerJob(), Args{"--gpus", "0", "--bucket-size", "30"}).Wait(), 0);
  ExpectTrainedOnGpusAsOnOneDevice(bed_, TaggerJob());
}

TEST_F(GpuTest, TrainsThroughSeparateServers) {
  Process& server = bed_.StartServer(TaggerJob(), {"--shards", "2"});
  Process& shard = bed_.StartShard();
  ASSERT_EQ(bed_.StartWorker({"--gpus", "0"}).Wait(), 0);
  ASSERT_EQ(server.Wait(), 0);
  EXPECT_EQ(shard.Wait(), 0);
  ExpectTrainedOnGpusAsOnOneDevice(bed_, TaggerJob());
}

// On a GPU, backward runs on another thread and the shard's arithmetic on other kernels.
TEST_F(GpuTest, ClipsSkipsAndRedoesAsOneDeviceDoes) {
  const Job job = {.args = {.nan_gradient_at = 13, .reentrant_after = 2}, .clip_grad_norm = 1};
  ASSERT_EQ(bed_.StartTrain(job, Args{"--gpus", "0", "--bucket-size", "30"}).Wait(), 0);
  EXPECT_TRUE(EqualToRounding(ReadResults(bed_.out()), TrainOnOneDevice(job)));
}

TEST_F(GpuTest, TheShardOnTheGpuRunsEveryOptimizer) {
  for (const char* name : {"sgd", "adam", "adamw", "rmsprop", "adagrad"}) {
    SCOPED_TRACE(name);
    Job job = TaggerJob();
    job.optimizer = {{"name", name}, {"lr", "0.01"}, {"weight_decay", "0.1"}};
    if (job.optimizer["name"] != "sgd") job.optimizer["eps"] = "1e-3";
    Testbed bed;
    ASSERT_EQ(bed.StartTrain(job, Args{"--gpus", "0"}).Wait(), 0);
    ExpectTrainedOnGpusAsOnOneDevice(bed, job);
  }
}

TEST_F(GpuTest, RedoesAStepThatRunsOutOfMemoryInSmallerPasses) {
  const Args query = {"-i", "0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"};
  const Job job = {.args = {.ballast_mib = std::stoll(NvidiaSmi(query).at(0)) / 6}};
  Process& train = bed_.StartTrain(job, Args{"--gpus", "0"});
  ASSERT_EQ(train.Wait(), 0);
  EXPECT_THAT(train.Stderr(), testing::HasSubstr("gpu 0 ran out of memory on 8 samples"));
  EXPECT_TRUE(EqualToRounding(ReadResults(bed_.out()), TrainOnOneDevice(job)));
}

TEST_F(GpuTest, TheShardOnTheGpuResumesFromACheckpoint) {
  Job job = TaggerJob();
  for (job.epochs = 1; job.epochs <= 2; ++job.epochs) {
    ASSERT_EQ(bed_.StartTrain(job, Args{"--gpus", "0"}).Wait(), 0);
    ExpectTrainedOnGpusAsOnOneDevice(bed_, job);
  }
}

// A rounding difference can move a value by a whole step of the format, so the two are only close.
TEST_F(GpuTest, LossyWiresTrainAsOnTheCpu) {
  for (const std::string wire : {"bf16", "int8"}) {
    const Job job = {.more = "wire: " + wire + "\n"};
    const std::vector<double> expected = Testbed().Train(job, {}).Column("loss");
    for (const Args& flags : {Args{}, Args{"--workers=1"}, Args{"--workers=1", kOverTheNetwork}}) {
      SCOPED_TRACE(wire + testing::PrintToString(flags));
      Testbed bed;
      ASSERT_EQ(bed.StartTrain(job, Concat({"--gpus", "0"}, flags)).Wait(), 0);
      EXPECT_THAT(ReadResults(bed.out()).Column("loss"),
                  testing::Pointwise(testing::DoubleNear(1e-3 * expected[0]), expected));
    }
  }
}

TEST_F(GpuPairTest, AnIdleGpuContributesZeros) {
  Job job = TaggerJob();
  job.batch_size = 1;
  job.steps = 8;
  ASSERT_EQ(bed_.StartTrain(job, Args{"--gpus", "0,1"}).Wait(), 0);
  ExpectTrainedOnGpusAsOnOneDevice(bed_, job);
}

TEST_F(GpuPairTest, TrainsOnBoth) {
  ASSERT_EQ(bed_.StartTrain(TaggerJob(), Args{"--gpus", "0,1", "--bucket-size", "30"}).Wait(), 0);
  ExpectTrainedOnGpusAsOnOneDevice(bed_, TaggerJob());
}

TEST_F(GpuPairTest, UsingTheSecondLeavesNoContextOnTheFirst) {
  // CUDA is made to number the GPUs as nvidia-smi does.
  Process& train = bed_.StartTrain(
      {.args = {.gate_from = 16}}, {"--gpus", "1"},
      {.environment = {{"CUDA_DEVICE_ORDER", "PCI_BUS_ID"}, {"CUDA_VISIBLE_DEVICES", "0,1"}}});
  bed_.AwaitGate(train);
  const std::vector<pid_t> pids = ProcessTree(train.pid());

  ASSERT_FALSE(HasContextOn("0", pids));
  if (!HasContextOn("1", pids)) GTEST_SKIP() << "nvidia-smi can't see this container's processes";
  bed_.gate().Open();
  EXPECT_EQ(train.Wait(), 0);
}

}  // namespace
}  // namespace gradsum::test
