#include <csignal>
#include <string>
#include <tuple>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/fault_grid.h"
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
  Quick quick = Quick::kNeither;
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
    // The first worker must get to upload before the second is started.
    const char* workers = point() == "upload" ? "1" : "2";
    return bed_.StartServer(
        job_, {"--shards", "2", "--min-workers", workers, "--peer-timeout", kills() ? "60" : "3"},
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
              .more = std::string("update: shards\ncheckpoint: {every_steps: 2, keep: 1}\n") +
                      (kills() ? "" : "deterministic: true\n")};
  Testbed bed_;
};

std::string NameOf(const testing::TestParamInfo<FaultTest::ParamType>& info) {
  const Moment& moment = std::get<0>(info.param);
  return moment.point + std::string(moment.over_the_network ? "_over_the_network" : "") +
         (std::get<1>(info.param) == SIGKILL ? "_kill" : "_stop");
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
    // The survivor has then staged some weights of the attempt that is dropped.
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

std::vector<Moment> WorkerMoments() {
  return {{"upload", 1},
          {"forward", 3},
          {"exchange", 3, Quick::kKill},
          {"backward", 8},
          {"push", 24, Quick::kStop},
          {"pull", 24},
          {"report", 3},
          {"evaluate", 1},
          {"push", 390, Quick::kNeither, true},
          {"pull", 390, Quick::kKill, true}};
}

INSTANTIATE_TEST_SUITE_P(In, WorkerFaultTest, QuickCells(WorkerMoments()), NameOf);
INSTANTIATE_TEST_SUITE_P(LongIn, WorkerFaultTest, LongCells(WorkerMoments()), NameOf);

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

std::vector<Moment> ShardMoments() {
  return {{"sum", 52, Quick::kStop},
          {"clip", 26},
          {"hold", 2},
          {"read_state", 6, Quick::kKill},
          {"restore", 2}};
}

INSTANTIATE_TEST_SUITE_P(In, ShardFaultTest, QuickCells(ShardMoments()), NameOf);
INSTANTIATE_TEST_SUITE_P(LongIn, ShardFaultTest, LongCells(ShardMoments()), NameOf);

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

std::vector<Moment> ServerMoments() {
  return {{"sum", 52},
          {"commit", 8, Quick::kStop},
          {"hold", 2},
          {"checkpoint_tensors", 2},
          {"checkpoint_manifest", 2},
          {"checkpoint_rename", 2, Quick::kKill},
          {"checkpoint_prune", 1},
          {"save_model", 1}};
}

INSTANTIATE_TEST_SUITE_P(In, ServerFaultTest, QuickCells(ServerMoments()), NameOf);
INSTANTIATE_TEST_SUITE_P(LongIn, ServerFaultTest, LongCells(ServerMoments()), NameOf);

}  // namespace
}  // namespace gradsum::test
