#include "server/coordinator/coordinator.h"

#include <algorithm>
#include <iterator>

#include "tests/support/protos.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::FailsWith;
using test::Proto;
using testing::Contains;
using testing::HasSubstr;

constexpr char kModel[] =
    "schema {parameters {names: 'w' shape: 64 dtype: DTYPE_F32}"
    "        kept {names: 'b' shape: 2 dtype: DTYPE_U8} buffers: 1} kept_hashes: 5 ";
constexpr MemberId kShardA = 1;
constexpr MemberId kShardB = 2;

// Plays the members of a job with 2 shards, 10 samples and batches of 4.
class CoordinatorTest : public testing::Test {
 protected:
  void Create(const std::string& settings = "", int min_workers = 2) {
    coordinator_ = std::make_unique<Coordinator>(
        Proto<v1::Job>("batch_size: 4 epochs: 20 optimizer {defaults {lr: 0.5}} ", settings),
        Coordinator::Options{.shards = 2, .min_workers = min_workers});
  }

  template <typename... Pieces>
  void Worker(MemberId id, const Pieces&... text) {
    Keep(coordinator_->OnWorker(id, Proto<v1::WorkRequest>(text...)));
  }
  template <typename... Pieces>
  void Shard(MemberId id, const Pieces&... text) {
    Keep(coordinator_->OnShard(id, Proto<v1::ServeRequest>(text...)));
  }
  void Disconnect(MemberId id) { Keep(coordinator_->OnDisconnect(id)); }

  void Load(MemberId id,
            const std::string& description = absl::StrCat(kModel, "train {size: 10}")) {
    Worker(id, "hello {protocol: 1 host: 'h' devices: 'cpu 0'}");
    Worker(id, "loaded {", description, "}");
  }

  // Up to the first assignments, attempt 2, of workers 10 and 11.
  void Begin(const std::string& settings = "") {
    Create(settings);
    Load(10);
    Load(11);
    for (const MemberId id : {kShardA, kShardB}) Shard(id, "hello {protocol: 1}");
    for (const MemberId id : {kShardA, kShardB}) Shard(id, "done {}");
    for (const MemberId id : {10, 11}) Worker(id, "done {}");
    Worker(10, "piece {data: 'ab'}");
    Worker(10, "report {attempt: 1}");
    Update(1, "0");
  }

  void Report(MemberId id, int attempt, const std::string& more = "") {
    Worker(id, "report {attempt: ", attempt, " samples: 2 lr_factor: 1 ", more, "}");
  }
  void Update(int attempt, const char* second_squared_norm = "16") {
    Shard(kShardA, "updated {attempt: ", attempt, " squared_norm: 9}");
    Shard(kShardB, "updated {attempt: ", attempt, " squared_norm: ", second_squared_norm, "}");
  }

  template <typename T>
  std::vector<T> All() const {
    std::vector<T> found;
    for (const Command& command : commands_) {
      if (const T* wanted = std::get_if<T>(&command)) found.push_back(*wanted);
    }
    return found;
  }
  // The `back`th last message to a worker.
  v1::WorkResponse Told(MemberId id, int back = 0) const {
    std::vector<TellWorker> told = All<TellWorker>();
    std::erase_if(told, [&](const TellWorker& tell) { return tell.worker != id; });
    return told.at(told.size() - 1 - back).message;
  }
  std::vector<std::string> Notices() const {
    std::vector<std::string> texts;
    for (const Notice& notice : All<Notice>()) texts.push_back(notice.text);
    return texts;
  }

 private:
  void Keep(Commands commands) { std::ranges::move(commands, std::back_inserter(commands_)); }

  std::unique_ptr<Coordinator> coordinator_;
  Commands commands_;
};

TEST_F(CoordinatorTest, CommitsOnlyWhenEveryWorkerAndShardHasAnswered) {
  Begin();
  EXPECT_EQ(Told(11).assignment().range().begin(), 2);
  EXPECT_EQ(Told(11).assignment().next().begin(), 6);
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
  Worker(11, "exchange {attempt: 2 counts {key: 'a' value: 9} counts {key: 'b' value: 4}}");
  Worker(10, "exchange {attempt: 1 counts {key: 'a' value: 50}}");
  EXPECT_FALSE(Told(11).has_exchange());
  Worker(10, "exchange {attempt: 2 counts {key: 'a' value: 1}}");
  for (const MemberId id : {10, 11}) {
    EXPECT_EQ(Told(id).exchange().counts().at("a"), 10);
    EXPECT_EQ(Told(id).exchange().counts().at("b"), 4);
  }
}

TEST_F(CoordinatorTest, ClipsByTheNormOverAllShards) {
  Begin("clip_grad_norm: 1");
  Shard(kShardA, "summed {attempt: 2 squared_norm: 9}");
  EXPECT_FALSE(All<TellShard>().back().message.has_clip());
  Shard(kShardB, "summed {attempt: 2 squared_norm: 16}");
  EXPECT_NEAR(All<TellShard>().back().message.clip().scale(), 0.2, 1e-6);
}

TEST_F(CoordinatorTest, ANanOnOneShardSkipsTheStepAndItsBuffers) {
  Begin();
  for (const MemberId id : {10, 11}) Report(id, 2, "buffers {data: 'zz'}");
  Update(2, "nan");
  EXPECT_TRUE(All<Record>().at(0).skipped);
  EXPECT_EQ(Told(10).assignment().base(), 1);
  EXPECT_EQ(Told(10).assignment().range().begin(), 4);
  EXPECT_FALSE(Told(10, 1).has_piece());
}

TEST_F(CoordinatorTest, AnFp16OverflowHalvesTheScaleAndRedoesTheStep) {
  Begin("precision: PRECISION_FP16");
  for (const MemberId id : {10, 11}) Report(id, 2);
  Update(2, "inf");
  EXPECT_TRUE(All<Record>().empty());
  EXPECT_EQ(Told(10).assignment().range().begin(), 0);
  EXPECT_EQ(Told(10).assignment().loss_scale(), 32768);
}

TEST_F(CoordinatorTest, SharesAreWholeGroups) {
  Begin("group_size: 3");
  EXPECT_EQ(Told(10).assignment().range().end(), 2);
  EXPECT_EQ(Told(11).assignment().range().groups(), 1);
}

TEST_F(CoordinatorTest, WorkersAtDifferentLayersFailTheJobInsteadOfHanging) {
  Begin();
  Worker(10, "exchange {attempt: 2 label: 'bn1' values: 1}");
  Report(11, 2);
  EXPECT_THAT(All<JobEnds>().at(0).status, FailsWith(absl::StatusCode::kInvalidArgument, "bn1"));
}

TEST_F(CoordinatorTest, ManySkipsInARowFailTheJob) {
  Begin();
  for (int attempt = 2; attempt < 2 + Coordinator::kMaxSkips; ++attempt) {
    EXPECT_TRUE(All<JobEnds>().empty());
    for (const MemberId id : {10, 11}) Report(id, attempt);
    Update(attempt, "inf");
  }
  EXPECT_THAT(All<JobEnds>().at(0).status, FailsWith(absl::StatusCode::kAborted, "in a row"));
}

TEST_F(CoordinatorTest, ALostWorkersShareIsRedoneAndOldAnswersAreIgnored) {
  Begin();
  Disconnect(11);
  EXPECT_EQ(Told(10, 1).drop().attempt(), 2);
  EXPECT_EQ(Told(10).assignment().range().end(), 4);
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
  for (const MemberId id : {10, 11}) Report(id, 2, "buffers {data: 'zz'}");
  Update(2);
  EXPECT_EQ(Told(12, 1).piece().data(), "zz");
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
  Shard(15, "hello {protocol: 1}");
  EXPECT_THAT(All<TellShard>().back().message.stop().message(), HasSubstr("--shards"));
  EXPECT_TRUE(All<JobEnds>().empty());
}

TEST_F(CoordinatorTest, FailsOnlyWhenTheLastWorkerThatMightLoadHasFailed) {
  Create();
  Worker(10, "hello {protocol: 1 devices: 'cpu 0'}");
  Worker(10, "failure {code: 3 message: 'no data'}");
  EXPECT_TRUE(All<JobEnds>().empty());
  Worker(11, "hello {protocol: 1 devices: 'cpu 0'}");
  Worker(11, "failure {code: 3 message: 'no data'}");
  EXPECT_THAT(All<JobEnds>().at(0).status,
              FailsWith(absl::StatusCode::kInvalidArgument, "no data"));
}

TEST_F(CoordinatorTest, ALostShardFailsTheJob) {
  Begin();
  Disconnect(kShardB);
  EXPECT_THAT(All<JobEnds>().at(0).status, FailsWith(absl::StatusCode::kUnavailable, "shard"));
}

TEST_F(CoordinatorTest, WarnsOfSettingsThatCanHaveNoEffect) {
  Create("schedule {warmup_steps: 1000}");
  Load(10);
  EXPECT_THAT(Notices(), Contains(HasSubstr("has only 60 steps")));
}

}  // namespace
}  // namespace gradsum
