#include <algorithm>
#include <csignal>
#include <filesystem>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/reference/reference.h"

namespace gradsum::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

Job WithEpochs(Job job, int64_t epochs) {
  job.epochs = epochs;
  return job;
}

TEST(LongResumeTest, GoesOnForMoreEpochsOnAnyLayout) {
  Testbed bed;
  bed.Train(WithEpochs(TaggerJob(), 1), {.workers = 2, .shards = 3});
  bed.Train(WithEpochs(TaggerJob(), 2), {.devices = 2, .shards = 2, .chunk_size = 50});
  const Job job = WithEpochs(TaggerJob(), 3);
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {}), TrainOnOneDevice(job)));
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {}), TrainOnOneDevice(job))) << "with nothing to do";
}

// Every later release must pass this with the stored files as they are.
TEST(ResumeTest, OpensARunOfFormatVersion1) {
  Testbed bed;
  fs::copy(STORED_RUNS "/version_1", bed.out(),
           fs::copy_options::recursive | fs::copy_options::copy_symlinks);
  const std::string stored_log = ReadFile(bed.out() / "metrics.jsonl");
  EXPECT_TRUE(
      EqualToRounding(bed.Train(TaggerJob(), {.shards = 2}), TrainOnOneDevice(TaggerJob())));
  EXPECT_THAT(ReadFile(bed.out() / "metrics.jsonl"), testing::StartsWith(stored_log));
}

TEST(LongResumeTest, CtrlCSavesTheLastStepAndExitsThree) {
  const Job job = {.args = {.eval_samples = 5, .gate_after = 4}};
  Testbed bed;
  Process& train = bed.StartTrain(job, Layout{.workers = 2, .shards = 2});
  bed.AwaitGate(train);
  kill(-train.pid(), SIGINT);
  train.AwaitLog("saved");
  bed.gate().Open();
  EXPECT_EQ(train.Wait(), 3);
  EXPECT_THAT(train.Stderr(), HasSubstr("resumes from its checkpoint at step 4"));
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {}), TrainOnOneDevice(job)));
}

TEST(ResumeTest, OnSigtermServersSaveAndTheOthersWaitForThem) {
  const Job job = {.args = {.gate_after = 4}};
  const Args flags = {"--shards", "2", "--min-workers", "2", "--peer-timeout", "3"};
  Testbed bed;
  Process& server = bed.StartServer(job, flags);
  Process& shard = bed.StartShard();
  Process& worker = bed.StartWorker({"--cpus", "1"});
  Process& doomed = bed.StartWorker({"--cpus", "1"});
  bed.AwaitGate(server);
  shard.Signal(SIGTERM);
  EXPECT_EQ(shard.Wait(), 3);
  server.AwaitLog("resuming from");
  server.Signal(SIGTERM);
  EXPECT_EQ(server.Wait(), 3);
  EXPECT_THAT(server.Stderr(), HasSubstr("step-00000004"));

  // --min-workers gates only the start.
  doomed.Kill();
  bed.gate().Open();
  bed.StartShard();
  EXPECT_EQ(bed.StartServer(job, flags).Wait(), 0);
  EXPECT_EQ(worker.Wait(), 0);
  EXPECT_TRUE(EqualToRounding(ReadResults(bed.out()), TrainOnOneDevice(job)));
}

TEST(ResumeTest, DeterministicGivesTheSameBitsAlsoAcrossAResume) {
  Job job = TaggerJob();
  job.shuffle = true;
  job.more = "deterministic: true\n";
  const Layout layout = {.workers = 3, .shards = 2};
  Testbed straight;
  straight.Train(WithEpochs(job, 4), layout);
  Testbed resumed;
  resumed.Train(WithEpochs(job, 1), layout);
  resumed.Train(WithEpochs(job, 4), layout);
  EXPECT_TRUE(ReadFile(straight.out() / "model.safetensors") ==
              ReadFile(resumed.out() / "model.safetensors"));
}

TEST(ResumeTest, FallsBackFromADamagedCheckpointAndLogsEachStepOnce) {
  const Job job = {.more = "checkpoint: {every_steps: 2}\n"};
  Testbed bed;
  bed.Train(job, {});
  fs::resize_file(bed.out() / "checkpoints/step-00000006/optimizer.safetensors", 100);
  Process& train = bed.StartTrain(WithEpochs(job, 3), Layout());
  ASSERT_EQ(train.Wait(), 0);
  EXPECT_THAT(train.Stderr(), testing::ContainsRegex("warning: [^\n]*step-00000006"));
  EXPECT_TRUE(EqualToRounding(ReadResults(bed.out()), TrainOnOneDevice(WithEpochs(job, 3))));
}

TEST(LongResumeTest, WithNoCheckpointItStartsOverAndKeepsTheOldLog) {
  const Job job = {.args = {.gate_after = 2}};
  Testbed bed;
  Process& train = bed.StartTrain(job, Args{"--cpus", "1"});
  bed.AwaitGate(train);
  // The log is written in the background.
  bed.AwaitRecords(train, 2);
  train.Kill();
  bed.gate().Open();
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {}), TrainOnOneDevice(job)));
  EXPECT_EQ(std::ranges::count(ReadFile(bed.out() / "metrics.previous.jsonl"), '\n'), 2);
}

TEST(ResumeTest, AnIncompatibleJobIsToldWhatChangedAndLosesNothing) {
  Testbed bed;
  bed.Train({}, {});
  const auto files = [&] {
    return ReadFile(bed.out() / "metrics.jsonl") + ReadFile(bed.out() / "job.yaml");
  };
  const std::string before = files();
  const auto refusal = [&](const Job& job, const Environment& environment = {}) {
    Process& train = bed.StartTrain(job, {"--cpus", "1"}, {.environment = environment});
    EXPECT_EQ(train.Wait(), 2);
    return train.Stderr();
  };
  EXPECT_THAT(refusal({.batch_size = 6, .seed = 8}),
              AllOf(HasSubstr("batch_size"), HasSubstr("seed")));
  EXPECT_THAT(refusal({}, WithKnob("table_size", 21)), HasSubstr("\"table\""));
  EXPECT_THAT(refusal({.epochs = 3}, WithKnob("samples", 25)), HasSubstr("25 samples"));
  EXPECT_THAT(refusal({.epochs = 1}), HasSubstr("already taken 6"));
  EXPECT_EQ(files(), before);
}

TEST(LongResumeTest, ResultsFromPastTheJobsNewEndAreKept) {
  Testbed bed;
  bed.Train({.epochs = 1}, {});
  bed.Train({.epochs = 2, .more = "checkpoint: false\n"}, {});
  const std::string later_model = ReadFile(bed.out() / "model.safetensors");
  EXPECT_TRUE(EqualToRounding(bed.Train({.epochs = 1}, {}), TrainOnOneDevice({.epochs = 1})));
  EXPECT_TRUE(ReadFile(bed.out() / "model.previous.safetensors") == later_model);
  EXPECT_EQ(std::ranges::count(ReadFile(bed.out() / "metrics.previous.jsonl"), '\n'), 6);
}

TEST(LongResumeTest, AHangUpSavesACheckpointEvenIfTheLogWasMovedAway) {
  Testbed bed;
  Process& server = bed.StartServer({.args = {.gate_after = 2}});
  bed.AwaitGate(bed.StartWorker({"--cpus", "1"}));
  fs::rename(bed.out() / "metrics.jsonl", bed.out() / "moved.jsonl");
  server.Signal(SIGHUP);
  EXPECT_EQ(server.Wait(), 3);
  EXPECT_TRUE(exists(bed.out() / "checkpoints/step-00000002/manifest.json"));
}

TEST(LongResumeTest, AServerThatDiedWritingTheModelWritesItWithNoMembers) {
  Testbed bed;
  bed.Train(TaggerJob(), {.shards = 2});
  const std::string model = ReadFile(bed.out() / "model.safetensors");
  fs::remove(bed.out() / "model.safetensors");
  EXPECT_EQ(bed.StartServer(TaggerJob(), {"--shards", "2", "--peer-timeout", "1"}).Wait(), 0);
  EXPECT_TRUE(ReadFile(bed.out() / "model.safetensors") == model);
}

TEST(ResumeTest, KeepsTheBestBesideTheLatest) {
  Job job = WithEpochs(TaggerJob(), 3);
  job.more = "checkpoint: {keep: 1, best: {max: loss}}\n";
  Testbed bed;
  const Results results = bed.Train(job, {});
  const std::vector<double> losses = results.Column("loss", "eval");
  ASSERT_EQ(std::ranges::max_element(losses), losses.begin());
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(bed.out() / "checkpoints")) {
    names.push_back(entry.path().filename());
  }
  EXPECT_THAT(names, testing::UnorderedElementsAre("best", "step-00000004", "step-00000012"));
  EXPECT_EQ(fs::read_symlink(bed.out() / "checkpoints/best"), "step-00000004");
}

TEST(ResumeTest, TwoServersCannotShareAnOut) {
  Testbed bed;
  Process& first = bed.StartServer({});
  Process& second = bed.StartTrain({}, Layout());
  EXPECT_EQ(second.Wait(), 1);
  EXPECT_THAT(second.Stderr(), HasSubstr("in use by another server"));
  bed.StartWorker({"--cpus", "1"});
  EXPECT_EQ(first.Wait(), 0);
}

TEST(LongResumeTest, MembersExitZeroIfTheLastReplyIsLost) {
  Testbed bed;
  Process& server = bed.StartServer({}, {"--shards", "2"}, bed.WithFault("farewell", 1, SIGKILL));
  Process& shard = bed.StartShard();
  Process& worker = bed.StartWorker({"--cpus", "1"});
  EXPECT_EQ(server.Wait(), 128 + SIGKILL);
  EXPECT_EQ(shard.Wait(), 0);
  EXPECT_EQ(worker.Wait(), 0);
}

}  // namespace
}  // namespace gradsum::test
