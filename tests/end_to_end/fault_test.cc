#include <csignal>
#include <string>
#include <tuple>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/reference/reference.h"

// Each process is killed, and frozen, in each phase of a step and of a checkpoint. A killed one is
// started again, and a frozen one is woken once the others have given it up.
namespace gradsum::test {
namespace {

using testing::HasSubstr;
using testing::Not;

struct Moment {
  const char* point;
  // Late enough, where it can be, that there is progress to lose.
  int count;
  // For the workers. Otherwise they share their memory with the shards.
  bool over_the_network = false;
};

class FaultTest : public testing::TestWithParam<std::tuple<Moment, int>> {
 protected:
  std::string point() const { return std::get<0>(GetParam()).point; }
  bool kills() const { return std::get<1>(GetParam()) == SIGKILL; }
  Environment Fault() const {
    return bed_.WithFault(point(), std::get<0>(GetParam()).count, std::get<1>(GetParam()));
  }

  Process& StartServer(const Environment& environment = {}) {
    return bed_.StartServer(
        job_, {"--shards", "2", "--min-workers", "2", "--peer-timeout", kills() ? "60" : "3"},
        environment);
  }

  void ExpectTheUndisturbedResult(const std::vector<Process*>& processes) const {
    for (Process* process : processes) ASSERT_EQ(process->Wait(), 0);
    EXPECT_TRUE(EqualToRounding(ReadResults(bed_.out()), TrainOnOneDevice(job_)));
  }

  // A job that starts over must wait for both workers, or one could miss the end. The peer timeout
  // sees to that where it is long, and `deterministic` where it has to be short.
  Job job_ = {.args = {.eval_samples = 7},
              .epochs = 4,
              .clip_grad_norm = point() == "clip" ? 0.5 : 0,
              .more = std::string("checkpoint: {every_steps: 2, keep: 1}\n") +
                      (kills() ? "" : "deterministic: true\n")};
  Testbed bed_;
};

std::string NameOf(const testing::TestParamInfo<FaultTest::ParamType>& info) {
  return std::get<0>(info.param).point +
         std::string(std::get<1>(info.param) == SIGKILL ? "_kill" : "_stop");
}

auto BothSignalsAt(const std::vector<Moment>& moments) {
  return testing::Combine(testing::ValuesIn(moments), testing::Values(SIGKILL, SIGSTOP));
}

using WorkerFaultTest = FaultTest;

TEST_P(WorkerFaultTest, TheOthersGoOnWithNoRollback) {
  // The job waits near its end for the victim to come back.
  job_.args.gate_after = 10;
  // Sums that wait for their turn must not wait for a dead worker.
  job_.more = point() == "push" ? "deterministic: true\n" : "";
  Args link;
  if (std::get<0>(GetParam()).over_the_network) {
    link = {kOverTheNetwork};
    // The survivor has then loaded some weights of the attempt that is dropped.
    job_.args.table_size = 1500;
  }
  Process& server = StartServer();
  Process& shard = bed_.StartShard();
  Process* victim = &bed_.StartWorker(Concat({"--cpus", "1"}, link), Fault());
  if (point() == "upload") bed_.AwaitFault();
  Process& survivor = bed_.StartWorker(Concat({"--cpus", "2"}, link));

  server.AwaitLog("lost worker");
  if (point() != "upload") bed_.AwaitGate(survivor);
  if (kills()) {
    ASSERT_EQ(victim->Wait(), 128 + SIGKILL);
    victim = &bed_.StartWorker({"--cpus", "1"});
  } else {
    victim->Signal(SIGCONT);
  }
  server.AwaitLog("worker 3");
  bed_.gate().Open();

  ExpectTheUndisturbedResult({&server, &shard, &survivor, victim});
  EXPECT_THAT(survivor.Stderr(), Not(HasSubstr("rejoining")));
}

INSTANTIATE_TEST_SUITE_P(In, WorkerFaultTest,
                         BothSignalsAt({{"upload", 1},
                                        {"forward", 3},
                                        {"exchange", 3},
                                        {"backward", 8},
                                        {"push", 24},
                                        {"pull", 24},
                                        {"report", 3},
                                        {"evaluate", 1}}),
                         NameOf);

INSTANTIATE_TEST_SUITE_P(OverTheNetworkIn, WorkerFaultTest,
                         BothSignalsAt({{"push", 390, true}, {"pull", 390, true}}), NameOf);

using ShardFaultTest = FaultTest;

TEST_P(ShardFaultTest, TheJobResumesByItself) {
  if (point() == "restore") {
    Job shorter = job_;
    shorter.epochs = 1;
    bed_.Train(shorter, {});
  }
  Process& server = StartServer();
  Process* victim = &bed_.StartShard({}, Fault());
  Process& first = bed_.StartWorker({"--cpus", "1"});
  Process& second = bed_.StartWorker({"--cpus", "1", kOverTheNetwork});

  bed_.AwaitFault();
  if (kills()) {
    ASSERT_EQ(victim->Wait(), 128 + SIGKILL);
    victim = &bed_.StartShard();
  } else {
    server.AwaitLog("warning: lost ");
    victim->Signal(SIGCONT);
  }
  ExpectTheUndisturbedResult({&server, victim, &first, &second});
  EXPECT_THAT(server.Stderr(), HasSubstr("resumes from its checkpoint"));
}

INSTANTIATE_TEST_SUITE_P(
    In, ShardFaultTest,
    BothSignalsAt({{"sum", 52}, {"clip", 26}, {"hold", 2}, {"read_state", 6}, {"restore", 2}}),
    NameOf);

using ServerFaultTest = FaultTest;

TEST_P(ServerFaultTest, TheOthersWaitAndTheJobResumes) {
  Process* server = &StartServer(Fault());
  Process& shard = bed_.StartShard();
  Process& first = bed_.StartWorker({"--cpus", "1"});
  Process& second = bed_.StartWorker({"--cpus", "1", kOverTheNetwork});

  bed_.AwaitFault();
  if (kills()) {
    ASSERT_EQ(server->Wait(), 128 + SIGKILL);
    server = &StartServer();
  } else {
    for (Process* member : {&shard, &first, &second}) member->AwaitLog("rejoining");
    server->Signal(SIGCONT);
  }
  ExpectTheUndisturbedResult({server, &shard, &first, &second});
  EXPECT_THAT(server->Stderr(), HasSubstr("resuming from"));
}

INSTANTIATE_TEST_SUITE_P(In, ServerFaultTest,
                         BothSignalsAt({{"sum", 52},
                                        {"commit", 8},
                                        {"hold", 2},
                                        {"checkpoint_tensors", 2},
                                        {"checkpoint_manifest", 2},
                                        {"checkpoint_rename", 2},
                                        {"checkpoint_prune", 1},
                                        {"save_model", 1}}),
                         NameOf);

}  // namespace
}  // namespace gradsum::test
