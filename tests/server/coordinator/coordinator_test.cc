#include "tests/server/coordinator/coordinator_fixture.h"

namespace gradsum::test {
namespace {

using testing::Contains;
using testing::HasSubstr;

TEST_F(CoordinatorTest, CommitsOnlyWhenEveryWorkerAndShardHasAnswered) {
  Begin();
  EXPECT_EQ(Told(11).assignment().devices(0).range().begin(), 2);
  EXPECT_EQ(Told(11).assignment().devices(0).next().begin(), 6);
  Report(10, 2, "losses {name: 'a' weight: 1 total: 10 count: 1}");
  Report(10, 2, "losses {name: 'a' weight: 1 total: 99 count: 1}");
  Update(2);
  EXPECT_TRUE(All<Record>().empty());
  Report(11, 2, "losses {name: 'a' weight: 1 total: 18 count: 9}");
  ASSERT_EQ(All<Record>().size(), 1);
  EXPECT_DOUBLE_EQ(All<Record>()[0].loss, 2.8);
  EXPECT_DOUBLE_EQ(All<Record>()[0].grad_norm, 5);
  EXPECT_EQ(Told(10).assignment().base(), 2);
}

TEST_F(CoordinatorTest, GivesEveryWorkerTheWholeBatchsCounts) {
  Begin();
  Worker(11, "counts {attempt: 2 values {key: 'a' value: 9} values {key: 'b' value: 4}}");
  Worker(10, "counts {attempt: 1 values {key: 'a' value: 50}}");
  EXPECT_FALSE(Told(11).has_counts());
  Worker(10, "counts {attempt: 2 values {key: 'a' value: 1}}");
  for (const MemberId id : {10, 11}) {
    EXPECT_EQ(Told(id).counts().values().at("a"), 10);
    EXPECT_EQ(Told(id).counts().values().at("b"), 4);
  }
}

TEST_F(CoordinatorTest, AssumesCountsThatStayTheSameAndRedoesTheStepInWhichTheyDoNot) {
  Begin();
  const auto answer = [&](int more) {
    const v1::Assignment work = Told(10).assignment();
    const int64_t samples = SizeOf(work.devices(0).range());
    const auto attempt = static_cast<int>(work.attempt());
    Report(10, attempt, absl::StrCat("losses {name: 'a' count: ", samples, "}"));
    Report(11, attempt, absl::StrCat("losses {name: 'a' count: ", samples + more, "}"));
    Update(attempt);
    return work.assumed_counts().empty() ? 0 : work.assumed_counts().at("a");
  };
  // Every third batch is short.
  for (int step = 0; step < 13; ++step) ASSERT_EQ(answer(0), 0) << step;
  EXPECT_EQ(answer(0), 4);
  EXPECT_EQ(answer(0), 0);
  const uint64_t base = Told(10).assignment().base();
  EXPECT_EQ(answer(1), 4);
  EXPECT_EQ(All<Record>().size(), 15);
  EXPECT_EQ(Told(10).assignment().base(), base);
  EXPECT_EQ(answer(1), 0);
  EXPECT_EQ(All<Record>().size(), 16);
  for (int step = 0; step < 30; ++step) ASSERT_EQ(answer(0), 0) << step;
}

TEST_F(CoordinatorTest, TheTimesAreMeansOverDevicesAndAnEarlyFinishIsLoadingOrWaiting) {
  Begin();
  Report(10, 2, "seconds {data: 1 compute: 2 network: 1 wait: 1 data_ahead: 3} bytes_sent: 5");
  Report(11, 2, "seconds {compute: 8 data_ahead: 9} bytes_sent: 7");
  Update(2);
  EXPECT_THAT(All<Record>().at(0).seconds, testing::FieldsAre(2, 5, 0.5, 0.5));
  EXPECT_EQ(All<Record>().at(0).bytes_sent, 12);
}

TEST_F(CoordinatorTest, LoadingThatWasHiddenStillCountsAgainstADevicesSpeed) {
  Begin();
  for (int attempt = 2; attempt < 32; ++attempt) {
    Report(10, attempt, "seconds {data_ahead: 9 compute: 1}");
    Report(11, attempt, "seconds {data: 9 compute: 1}");
    Update(attempt);
    ASSERT_EQ(SizeOf(Told(10).assignment().devices(0).range()),
              SizeOf(Told(11).assignment().devices(0).range()));
  }
}

TEST_F(CoordinatorTest, ClipsByTheNormOverAllShards) {
  Begin("clip_grad_norm: 1 update: UPDATE_SHARDS");
  Shard(kShardA, "summed {attempt: 2 squared_norm: 9}");
  EXPECT_FALSE(All<TellShard>().back().message.has_clip());
  Shard(kShardB, "summed {attempt: 2 squared_norm: 16}");
  EXPECT_NEAR(All<TellShard>().back().message.clip().scale(), 0.2, 1e-6);
}

TEST_F(CoordinatorTest, ANanOnOneShardSkipsTheStepAndItsBuffers) {
  Begin("max_skipped: 1");
  for (const MemberId id : {10, 11}) Report(id, 2, "changes {data: 'zz'}");
  Update(2, "nan");
  EXPECT_TRUE(All<Record>().at(0).skipped);
  EXPECT_EQ(Told(10).assignment().base(), 1);
  EXPECT_EQ(Told(10).assignment().devices(0).range().begin(), 4);
  EXPECT_FALSE(Told(10, 1).has_state());
}

TEST_F(CoordinatorTest, AnFp16OverflowHalvesTheScaleAndRedoesTheStep) {
  Begin("precision: PRECISION_FP16");
  for (const MemberId id : {10, 11}) Report(id, 2);
  Update(2, "inf");
  EXPECT_TRUE(All<Record>().empty());
  EXPECT_EQ(Told(10).assignment().devices(0).range().begin(), 0);
  EXPECT_EQ(Told(10).assignment().loss_scale(), 32768);
}

TEST_F(CoordinatorTest, SharesAreWholeGroups) {
  Begin("group_size: 3");
  EXPECT_EQ(Told(10).assignment().devices(0).range().end(), 2);
  EXPECT_EQ(Told(11).assignment().devices(0).range().groups(), 1);
}

TEST_F(CoordinatorTest, WorkersAtDifferentLayersFailTheJobInsteadOfHanging) {
  Begin();
  Worker(10, "wait {attempt: 2 kind: KIND_FOR_WORKERS label: 'bn1'}");
  Report(11, 2);
  EXPECT_THAT(All<Termination>().at(0).status,
              FailsWith(absl::StatusCode::kInvalidArgument, "bn1"));
}

TEST(TellWorker, SendsSmallTensorsInOneMessageAndCutsLargeOnes) {
  const auto pieces_per_message = [](int tensors, size_t bytes) {
    TellWorker tell;
    for (int i = 0; i < tensors; ++i) {
      tell.tensors.emplace_back(i, std::make_shared<std::string>(bytes, 'x'));
    }
    std::vector<int> pieces;
    tell.ForEachMessage(
        [&](const auto& message) { pieces.push_back(message.state().pieces_size()); });
    return pieces;
  };
  EXPECT_THAT(pieces_per_message(159, 2048), testing::ElementsAre(159));
  EXPECT_THAT(pieces_per_message(1, 2 * kPieceBytes + 1), testing::ElementsAre(1, 1, 1));
}

TEST_F(CoordinatorTest, OneSkipTooManyFailsTheJob) {
  Begin("max_skipped: 2");
  for (int attempt = 2; attempt < 7; ++attempt) {
    EXPECT_TRUE(All<Termination>().empty());
    for (const MemberId id : {10, 11}) Report(id, attempt);
    Update(attempt, attempt % 2 == 0 ? "inf" : "1");
  }
  EXPECT_EQ(Told(10).assignment().step(), 3) << "it tries the last batch that trained";
  Commit(7);
  EXPECT_EQ(All<Record>().size(), 5);
  EXPECT_THAT(All<Termination>().at(0).status,
              FailsWith(absl::StatusCode::kAborted, "3 of the last"));
}

TEST_F(CoordinatorTest, ALostWorkersShareIsRedoneAndOldAnswersAreIgnored) {
  Begin();
  Disconnect(11);
  EXPECT_EQ(Told(10, 1).drop().attempt(), 2);
  EXPECT_EQ(Told(10).assignment().devices(0).range().end(), 4);
  EXPECT_EQ(Told(10).assignment().base(), 1);
  Report(10, 2);
  Update(2);
  Report(11, 3);
  EXPECT_TRUE(All<Record>().empty());
  Report(10, 3);
  Update(3);
  EXPECT_EQ(All<Record>().at(0).step, 1);
}

TEST_F(CoordinatorTest, AJoinerWaitsForTheNextAttemptAndGetsTheCommittedBuffers) {
  Begin();
  Load(12);
  Worker(12, "done {}");
  EXPECT_TRUE(Told(12).has_setup());
  for (const MemberId id : {10, 11}) Report(id, 2, "changes {data: 'zz'}");
  Update(2);
  EXPECT_EQ(Told(12, 1).state().pieces(0).data(), "zz");
  EXPECT_EQ(Told(12).assignment().shares(), 3);
}

TEST_F(CoordinatorTest, RefusesAWorkerThatDiffersAndSaysHow) {
  Begin();
  Worker(12, "hello {protocol: 99 devices: 'cpu 0'}");
  EXPECT_THAT(Told(12).stop().message(), HasSubstr("protocol version 99"));
  Load(13, absl::StrCat(kModel, "train {size: 11}"));
  EXPECT_THAT(Told(13).stop().message(), HasSubstr("has 11 samples"));
  Load(14, "schema {parameters {names: 'w' shape: 64 dtype: DTYPE_F32}} train {size: 10}");
  EXPECT_THAT(Told(14).stop().message(), HasSubstr("lacks \"b\""));
  Shard(15, "hello {protocol: 99}");
  EXPECT_THAT(All<TellShard>().back().message.stop().message(), HasSubstr("protocol version 99"));
  EXPECT_TRUE(All<Termination>().empty());
}

TEST_F(CoordinatorTest, FailsOnlyWhenTheLastWorkerThatMightLoadHasFailed) {
  Create();
  Worker(10, "hello {protocol: ", kProtocolVersion, " devices: 'cpu 0'}");
  Worker(10, "failure {code: 3 message: 'no data'}");
  EXPECT_TRUE(All<Termination>().empty());
  Worker(11, "hello {protocol: ", kProtocolVersion, " devices: 'cpu 0'}");
  Worker(11, "failure {code: 3 message: 'no data'}");
  EXPECT_THAT(All<Termination>().at(0).status,
              FailsWith(absl::StatusCode::kInvalidArgument, "no data"));
}

TEST_F(CoordinatorTest, WarnsOfSettingsThatCanHaveNoEffect) {
  Create("schedule {warmup_steps: 1000}", /*min_workers=*/1);
  Load(10);
  EXPECT_THAT(Notices(), Contains(HasSubstr("has only 60 steps")));
}

}  // namespace
}  // namespace gradsum::test
