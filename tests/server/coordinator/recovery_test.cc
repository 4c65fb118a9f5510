#include "tests/server/coordinator/coordinator_fixture.h"

namespace gradsum::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::Not;

using RecoveryTest = CoordinatorTest;

TEST_F(RecoveryTest, ALostShardStartsTheJobOver) {
  Begin();
  Disconnect(kShardB);
  EXPECT_TRUE(All<Termination>().at(0).rejoin);
}

TEST_F(RecoveryTest, AShardTooManyTakesThePlaceOfOneThatIsLostBeforeTheStart) {
  Create("", /*min_workers=*/1);
  Shard(2, "hello {protocol: ", kProtocolVersion, " endpoint {port: 8}}");
  Shard(3, "hello {protocol: ", kProtocolVersion, " endpoint {port: 9}}");
  EXPECT_THAT(Notices(), Contains(HasSubstr("port 9 waits as a spare")));
  Shard(4, "hello {protocol: ", kProtocolVersion, "}");
  Disconnect(2);
  Load(10);
  ASSERT_EQ(All<TellShard>().size(), 2);
  EXPECT_EQ(All<TellShard>()[0].shard, 3);
}

TEST_F(RecoveryTest, AStallNamesWhoIsAwaitedAndInWhichPhase) {
  Begin();
  const auto stall_at = [&](int seconds) {
    Tick(seconds);
    return Notices().back();
  };
  Worker(10, "counts {attempt: 2}");
  EXPECT_THAT(stall_at(29), Not(HasSubstr("no progress")));
  EXPECT_THAT(stall_at(30), AllOf(HasSubstr("for worker 2 (h: cpu 0) in"), HasSubstr("forward")));
  Worker(11, "counts {attempt: 2}");
  Report(11, 2);
  EXPECT_THAT(stall_at(60), HasSubstr("for worker 1 (h: cpu 0) in backward"));
  Report(10, 2);
  Shard(kShardA, "updated {attempt: 2}");
  EXPECT_THAT(stall_at(120), HasSubstr("for the shard at port 9 in the push and update"));
  EXPECT_FALSE(Told(10).has_drop());
}

TEST_F(RecoveryTest, AWorkerThatWaitsInAnExchangeOrForTheSumIsNotTheOneAwaited) {
  Begin();
  Worker(10, "wait {attempt: 2 kind: KIND_FOR_WORKERS label: 'bn1'}");
  Tick(30);
  EXPECT_THAT(Notices().back(), HasSubstr("for worker 2 (h: cpu 0) on the way to bn1"));
  Worker(10, "wait {attempt: 2}");
  Worker(11, "wait {attempt: 2 kind: KIND_AT_END exchanges: 3}");
  Tick(60);
  EXPECT_THAT(Notices().back(), HasSubstr("for worker 1 (h: cpu 0) in"));
}

TEST_F(RecoveryTest, OnlyTheWorkerThatTheOthersWaitForIsDroppedAtTheStepTimeout) {
  Begin("step_timeout_minutes: 1");
  Worker(10, "counts {attempt: 2}");
  Tick(50);
  Worker(11, "progress {}");
  Tick(110);
  EXPECT_TRUE(Told(11).has_assignment());
  Tick(111);
  EXPECT_THAT(Told(11).stop().message(), HasSubstr("step_timeout_minutes"));
  EXPECT_EQ(Told(10).assignment().shares(), 1);
}

TEST_F(RecoveryTest, AShardThatAnswersPingsButNeverUpdatesStartsTheJobOver) {
  Begin("step_timeout_minutes: 1");
  for (const MemberId id : {10, 11}) Report(id, 2);
  Shard(kShardA, "updated {attempt: 2}");
  Tick(61);
  EXPECT_THAT(All<Termination>().at(0).status.ToString(), HasSubstr("port 9 gave no update"));
  EXPECT_TRUE(All<Termination>().at(0).rejoin);
}

TEST_F(RecoveryTest, WorkersThatDisagreeOnTheRateEndTheJob) {
  Begin();
  Report(10, 2);
  Worker(11, "report {attempt: 2 samples: 2 lr_factor: 0.5}");
  Update(2);
  EXPECT_THAT(All<Termination>().at(0).status,
              FailsWith(absl::StatusCode::kInvalidArgument, "lr_factor"));
}

TEST_F(RecoveryTest, TheTimerStartsACheckpointAndTrainingGoesOnWhileItIsWritten) {
  Begin("checkpoint {enabled: true every_minutes: 10}");
  Tick(599);
  Commit(2);
  EXPECT_FALSE(All<TellShard>().back().message.has_hold());
  Tick(600);
  Commit(3);
  EchoHolds();
  EXPECT_EQ(std::get<WriteCheckpoint>(All<IoRequest>().at(0)).checkpoint.position().steps(), 2);
  for (const int attempt : {4, 5, 6}) Commit(attempt);
  EXPECT_EQ(All<Record>().size(), 5);

  EndCheckpoint(absl::ResourceExhaustedError("the disk is full"));
  EXPECT_THAT(Notices(), Contains("no checkpoint of step 2: the disk is full"));
  EXPECT_TRUE(All<Termination>().empty());
}

TEST_F(RecoveryTest, ATaskThatFailsLosesNoStep) {
  Begin("checkpoint {enabled: true}");
  Commit(2);
  Worker(11, "failure {code: 2 message: 'bad sample'}");
  EchoHolds();
  EXPECT_EQ(All<IoRequest>().size(), 1);
  EXPECT_TRUE(All<Termination>().empty());
  EndCheckpoint(absl::OkStatus());
  EXPECT_THAT(All<Termination>().at(0).status, FailsWith(absl::StatusCode::kUnknown, "bad sample"));
}

TEST_F(RecoveryTest, ACheckpointThatFailedIsTriedOnceMoreAtTheEnd) {
  Begin("checkpoint {enabled: true every_steps: 1}");
  Commit(2);
  for (int tries = 1; tries <= 2; ++tries) {
    EchoHolds();
    ASSERT_EQ(All<IoRequest>().size(), tries);
    EndCheckpoint(absl::InternalError("no disk"));
    Worker(11, "failure {code: 2}");
  }
  EXPECT_EQ(All<Termination>().size(), 1);
}

TEST_F(RecoveryTest, AFaultThatMayBeTheHostsEndsTheJobOnlyIfItRecursElsewhere) {
  Begin();
  Load(12);
  Worker(12, "done {}");
  Worker(11, "failure {code: 10 message: 'ECC error'}");
  EXPECT_THAT(Told(11).stop().message(), HasSubstr("ECC error"));
  EXPECT_EQ(Told(10).assignment().attempt(), 3);
  Worker(10, "failure {code: 10}");
  EXPECT_EQ(All<Termination>().size(), 1);
}

TEST_F(RecoveryTest, AFailureCannotPassForTheEndOfTheJob) {
  Begin();
  Worker(11, "failure {code: 0}");
  EXPECT_FALSE(All<Termination>().at(0).status.ok());
}

TEST_F(RecoveryTest, AWorkerThatSendsNonsenseIsDismissedAndTheStepIsRedone) {
  const std::string long_name(kMaxNameBytes + 1, 'n');
  for (const std::string& nonsense : std::vector<std::string>{
           "report {attempt: 2 samples: 3}",
           "report {attempt: 2 samples: 2 changes {tensor: 1 data: 'zz'}}",
           "report {attempt: 2 samples: 2 changes {tensor: -1}}",
           "report {attempt: 2 samples: 2 changes {data: 'zzz'}}",
           "report {attempt: 2 samples: 2 changes {weighted_change: [1, 2]}}",
           "report {attempt: 2 samples: 2 metrics {name: '" + long_name + "'}}",
           "wait {attempt: 2 label: '" + long_name + "'}",
           "predictions {attempt: 2 first: 9223372036854775807 values: 'x'}",
           "redo {attempt: 2 device: 1}",
           "redo {attempt: 2 cause: CAUSE_OUT_OF_MEMORY samples: -4}"}) {
    SCOPED_TRACE(nonsense.substr(0, 80));
    Begin();
    Worker(11, nonsense);
    EXPECT_NE(Told(11).stop().code(), 0);
    EXPECT_EQ(Told(10).assignment().shares(), 1);
    EXPECT_TRUE(All<Termination>().empty());
  }
}

TEST_F(RecoveryTest, AFirstWorkerWithAnImpossibleModelIsDismissed) {
  for (const char* schema :
       {"parameters {names: 'w' shape: -1 dtype: DTYPE_F32}",
        "parameters {names: 'w' shape: [4294967296, 4294967296] dtype: DTYPE_F32}",
        "parameters {names: 'w' names: 'w' shape: 1 dtype: DTYPE_F32}",
        "parameters {shape: 1 dtype: DTYPE_F32}"}) {
    Create("", /*min_workers=*/1);
    Worker(11, "hello {protocol: ", kProtocolVersion, " devices: 'cpu 0'}");
    Load(10, absl::StrCat("schema {", schema, "} train {size: 10}"));
    EXPECT_NE(Told(10).stop().code(), 0) << schema;
    EXPECT_TRUE(All<Termination>().empty());
  }
}

TEST_F(RecoveryTest, AHostsNameStaysOnItsLine) {
  Create();
  Worker(10, "hello {protocol: ", kProtocolVersion,
         R"( host: 'a\nerror: \033[2J' devices: 'cpu 0'})");
  EXPECT_THAT(Notices(), Contains(R"(worker 1 (a\x0aerror: \x1b[2J: cpu 0) joined)"));
}

TEST_F(CoordinatorTest, ADeviceThatRunsOutOfMemoryTwiceOnOneSizeIsReportedOnce) {
  Begin();
  const auto run_out = [&](MemberId worker, int attempt) {
    Worker(worker, "redo {cause: CAUSE_OUT_OF_MEMORY samples: 2 attempt: ", attempt, "}");
  };
  run_out(10, 2);
  // Attempt 3 was given out before this worker's own limit was known.
  run_out(11, 2);
  run_out(11, 3);
  EXPECT_THAT(Notices(), testing::Contains(testing::HasSubstr("ran out of memory")).Times(2));
  EXPECT_EQ(Told(11).assignment().attempt(), 4);
  EXPECT_EQ(Told(11).assignment().devices(0).pass_size(), 1);
}

}  // namespace
}  // namespace gradsum::test
