// These tests run on whatever two GPUs their environment gives: simulated ones under ctest, and
// real ones in the GPU kit.

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/proc.h"
#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/reference/reference.h"

namespace gradsum::test {
namespace {

using testing::HasSubstr;

// The lines that nvidia-smi prints; none if it is missing or fails.
std::vector<std::string> NvidiaSmi(const Args& flags) {
  Process process(Concat({"nvidia-smi"}, flags), {});
  if (process.Wait() != 0) return {};
  return absl::StrSplit(process.Stdout(), '\n', absl::SkipEmpty());
}

// As gradsum reports it, which is right for a simulated GPU and a MIG slice too.
double MibOfFirstGpu() {
  Testbed bed;
  Process& train = bed.StartTrain({.steps = 1}, Args{"--gpus", "0"});
  EXPECT_EQ(train.Wait(), 0);
  const std::string log = train.Stderr();
  return 1024 * std::stod(log.substr(log.find(" of ") + 4));
}

// Makes the allocator of a simulated or a real GPU refuse to go past `mib`.
Environment WithGpuMemory(double mib) {
  return {{"SIMULATED_GPU_MIB", absl::StrCat(mib)},
          {"PYTORCH_CUDA_ALLOC_CONF",
           absl::StrCat("per_process_memory_fraction:", mib / MibOfFirstGpu())}};
}

// With buckets so small that collectives and copies run beside backward.
Args Flags(const std::string& layout) {
  return absl::StrSplit(layout + " --chunk-size 7 --bucket-size 30", ' ');
}

void ExpectTrainedOnGpusAsOnOneDevice(const Testbed& bed, const Job& job) {
  const Results results = ReadResults(bed.out());
  if (job.task == "tagger") {
    EXPECT_THAT(results.Column("metric/on_gpu"), testing::Each(1));
  }
  EXPECT_TRUE(EqualToRounding(results, TrainOnOneDevice(job)));
}

void ExpectTrainsAsOnOneDevice(const Job& job, const std::string& layout) {
  SCOPED_TRACE(layout);
  Testbed bed;
  ASSERT_EQ(bed.StartTrain(job, Flags(layout)).Wait(), 0);
  ExpectTrainedOnGpusAsOnOneDevice(bed, job);
}

TEST(GpuTest, OneTrainsWithTheOptimizerOnIt) { ExpectTrainsAsOnOneDevice(TaggerJob(), "--gpus 0"); }

TEST(GpuTest, TheSecondTrainsAlone) {
  ExpectTrainsAsOnOneDevice(TaggerJob(), "--gpus 1 --shards 2");
}

bool HasContextOn(const std::string& card, const std::vector<pid_t>& pids) {
  const std::vector<std::string> users =
      NvidiaSmi({"-i", card, "--query-compute-apps=pid", "--format=csv,noheader"});
  return std::ranges::any_of(
      pids, [&](pid_t pid) { return std::ranges::count(users, std::to_string(pid)) > 0; });
}

// The simulator checks as much of this as it can in every test.
TEST(LongGpuTest, UsingTheSecondCardLeavesNoContextOnTheFirst) {
  if (std::getenv("GRADSUM_GPU_RUNTIME") != nullptr) GTEST_SKIP() << "needs two real cards";
  const std::vector<std::string> cards = NvidiaSmi({"--query-gpu=uuid", "--format=csv,noheader"});
  if (cards.size() < 2) GTEST_SKIP() << "nvidia-smi shows fewer than two cards";
  Testbed bed;
  Process& train =
      bed.StartTrain({.args = {.gate_from = 16}}, {"--gpus", "1"},
                     {.environment = {{"CUDA_VISIBLE_DEVICES", cards[0] + "," + cards[1]}}});
  bed.AwaitGate(train);
  const std::vector<pid_t> pids = ProcessTree(train.pid());
  ASSERT_FALSE(HasContextOn(cards[0], pids));
  if (!HasContextOn(cards[1], pids)) GTEST_SKIP() << "nvidia-smi can't see these processes";
  bed.gate().Open();
  EXPECT_EQ(train.Wait(), 0);
}

TEST(LongGpuTest, TwoTrainAsTwoWorkers) {
  ExpectTrainsAsOnOneDevice(TaggerJob(), "--gpus 0,1 --workers 2 --shards 2");
}

TEST(LongGpuTest, TheGpuRunsEveryOptimizer) {
  for (const char* name : {"sgd", "adam", "adamw", "rmsprop", "adagrad"}) {
    SCOPED_TRACE(name);
    Job job = TaggerJob();
    job.optimizer = {{"name", name}, {"lr", "0.01"}, {"weight_decay", "0.1"}};
    if (job.optimizer["name"] != "sgd") job.optimizer["eps"] = "1e-3";
    ExpectTrainsAsOnOneDevice(job, "--gpus 0");
  }
}

// On a GPU, backward runs on another thread and the shard's arithmetic on other kernels.
Job TroubledJob() {
  return {.args = {.nan_gradient_at = 13, .reentrant_after = 2}, .clip_grad_norm = 1};
}

TEST(LongGpuTest, OneClipsSkipsAndRedoesAsOneDeviceDoes) {
  ExpectTrainsAsOnOneDevice(TroubledJob(), "--gpus 0");
}

TEST(LongGpuTest, ARunResumesOnOtherGpus) {
  Testbed bed;
  Job job = TaggerJob();
  job.epochs = 0;
  for (const char* layout : {"--gpus 0", "--gpus 0", "--gpus 0,1"}) {
    ++job.epochs;
    ASSERT_EQ(bed.StartTrain(job, Flags(layout)).Wait(), 0);
    ExpectTrainedOnGpusAsOnOneDevice(bed, job);
  }
}

// A rounding difference can move a value by a whole step of the format, so the two are only close.
void ExpectLossyWiresTrainAsOnTheCpu(const std::string& layout,
                                     const std::string& update = "shards",
                                     const std::string& cpu_layout = "--cpus 1") {
  for (const std::string wire : {"bf16", "int8"}) {
    SCOPED_TRACE(wire);
    const Job job = {.args = {.nan_gradient_at = 13},
                     .more = absl::StrCat("update: ", update, "\nwire: ", wire, "\n")};
    Testbed on_cpu;
    Testbed on_gpus;
    ASSERT_EQ(on_cpu.StartTrain(job, Flags(cpu_layout)).Wait(), 0);
    ASSERT_EQ(on_gpus.StartTrain(job, Flags(layout)).Wait(), 0);
    const std::vector<double> expected = ReadResults(on_cpu.out()).Column("loss");
    EXPECT_THAT(ReadResults(on_gpus.out()).Column("loss"),
                testing::Pointwise(testing::DoubleNear(1e-3 * expected[0]), expected));
  }
}

TEST(GpuTest, LossyWiresTrainOnAPair) { ExpectLossyWiresTrainAsOnTheCpu("--gpus 0,1"); }

TEST(LongGpuTest, LossyWiresReturnSumsToTwoWorkers) {
  ExpectLossyWiresTrainAsOnTheCpu("--gpus 0,1 --workers 2", "devices", "--cpus 1 --workers 2");
}

TEST(LongGpuTest, LossyWiresTrainOnOne) {
  ExpectLossyWiresTrainAsOnTheCpu("--gpus 0");
  ExpectLossyWiresTrainAsOnTheCpu("--gpus 0 --workers 1 --no-shared-memory");
}

TEST(LongGpuTest, AsyncAndLocalModeTrainAsOnCpus) {
  for (const std::string mode : {"async, max_staleness: 0", "local, steps: 2"}) {
    SCOPED_TRACE(mode);
    const Job job = {.more = "consistency: {mode: " + mode + "}\n"};
    Testbed bed;
    ASSERT_EQ(bed.StartTrain(job, Flags("--gpus 0,1")).Wait(), 0);
    const std::vector<double> expected = Testbed().Train(job, {.devices = 2}).Column("loss");
    EXPECT_THAT(ReadResults(bed.out()).Column("loss"),
                testing::Pointwise(testing::DoubleNear(1e-5 * expected[0]), expected));
  }
}

TEST(LongGpuPairTest, TrainsAsOneWorker) { ExpectTrainsAsOnOneDevice(TaggerJob(), "--gpus 0,1"); }

TEST(GpuPairTest, TrainsThroughSeparateServers) {
  Testbed bed;
  Process& server = bed.StartServer(TaggerJob(), {"--shards", "2"});
  Process& shard = bed.StartShard();
  ASSERT_EQ(bed.StartWorker({"--gpus", "0,1", kOverTheNetwork}).Wait(), 0);
  ASSERT_EQ(server.Wait(), 0);
  EXPECT_EQ(shard.Wait(), 0);
  ExpectTrainedOnGpusAsOnOneDevice(bed, TaggerJob());
}

TEST(LongGpuPairTest, AnIdleGpuContributesZeros) {
  Job job = TaggerJob();
  job.batch_size = 1;
  job.steps = 8;
  ExpectTrainsAsOnOneDevice(job, "--gpus 0,1");
}

TEST(GpuPairTest, ClipsSkipsAndRedoesAsOneDeviceDoes) {
  ExpectTrainsAsOnOneDevice(TroubledJob(), "--gpus 0,1");
}

TEST(LongGpuMemoryTest, AFullGpuRedoesTheStepInSmallerPasses) {
  const Job job = {.args = {.ballast_mib = static_cast<int64_t>(MibOfFirstGpu() / 6)}};
  Testbed bed;
  Process& train = bed.StartTrain(job, Args{"--gpus", "0"});
  ASSERT_EQ(train.Wait(), 0);
  EXPECT_THAT(train.Stderr(), HasSubstr("gpu 0 ran out of memory on 8 samples"));
  ExpectTrainedOnGpusAsOnOneDevice(bed, job);
}

// Of 7 samples the first GPU gets 4, and only it runs out. The other is then waiting for its
// counts, or is ahead of it in the collectives.
TEST(GpuMemoryTest, OneOfAPairRunsOutInForwardOrInBackward) {
  const Environment capped = WithGpuMemory(1000);
  for (const Knobs& knobs : {Knobs{.ballast_mib = 256}, Knobs{.backward_ballast_mib = 256}}) {
    const Job job = {.args = knobs, .batch_size = 7};
    Testbed bed;
    Process& train = bed.StartTrain(job, Flags("--gpus 0,1"), {.environment = capped});
    ASSERT_EQ(train.Wait(), 0);
    EXPECT_THAT(train.Stderr(), HasSubstr("gpu 0 ran out of memory on 4 samples"));
    ExpectTrainedOnGpusAsOnOneDevice(bed, job);
  }
}

// The parameter is where a worker is killed. The other has two GPUs, and pushes over the network.
class GpuFailureTest : public testing::TestWithParam<std::pair<const char*, int>> {};

TEST_P(GpuFailureTest, AKilledWorkerCostsNoStep) {
  const Job job = {.args = {.eval_samples = 7}, .epochs = 3};
  Testbed bed;
  Process& server = bed.StartServer(job, {"--min-workers", "2"});
  Process& victim =
      bed.StartWorker({"--gpus", "0"}, bed.WithFault(GetParam().first, GetParam().second, SIGKILL));
  Process& survivor = bed.StartWorker({"--gpus", "0,1", kOverTheNetwork});
  EXPECT_EQ(victim.Wait(), 128 + SIGKILL);
  ASSERT_EQ(survivor.Wait(), 0);
  ASSERT_EQ(server.Wait(), 0);
  ExpectTrainedOnGpusAsOnOneDevice(bed, job);
}

std::string NameOf(const testing::TestParamInfo<GpuFailureTest::ParamType>& info) {
  return info.param.first;
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuFailureTest, testing::Values(std::pair("backward", 8)), NameOf);
INSTANTIATE_TEST_SUITE_P(LongGpu, GpuFailureTest,
                         testing::Values(std::pair("forward", 3), std::pair("pull", 24)), NameOf);

// The first GPU is left in a collective that will never end.
TEST(GpuPairFailureTest, AWorkerThatLosesAGpuEndsAndTheNextGoesOn) {
  const Job job = {.args = {.gate_from = 12}};
  Testbed bed;
  Process& server = bed.StartServer(job);
  Process& maimed = bed.StartWorker({"--gpus", "0,1"}, WithKnob("counts", 1));
  bed.AwaitGate(maimed);
  for (const pid_t pid : ProcessTree(maimed.pid())) {
    if (pid != maimed.pid()) kill(pid, SIGKILL);
  }
  EXPECT_EQ(maimed.Wait(), 1);
  EXPECT_THAT(maimed.Stderr(), HasSubstr("lost gpu 1"));
  bed.gate().Open();
  ASSERT_EQ(bed.StartWorker({"--gpus", "0,1"}).Wait(), 0);
  ASSERT_EQ(server.Wait(), 0);
  ExpectTrainedOnGpusAsOnOneDevice(bed, job);
}

TEST(LongGpuPairFailureTest, AWorkerRejoinsARestartedServer) {
  const Job job = {.epochs = 4, .more = "checkpoint: {every_steps: 2}\n"};
  Testbed bed;
  Process& first = bed.StartServer(job, {}, bed.WithFault("commit", 8, SIGKILL));
  Process& worker = bed.StartWorker({"--gpus", "0,1"});
  ASSERT_EQ(first.Wait(), 128 + SIGKILL);
  ASSERT_EQ(bed.StartServer(job).Wait(), 0);
  EXPECT_EQ(worker.Wait(), 0);
  EXPECT_THAT(worker.Stderr(), HasSubstr("rejoining"));
  ExpectTrainedOnGpusAsOnOneDevice(bed, job);
}

}  // namespace
}  // namespace gradsum::test
