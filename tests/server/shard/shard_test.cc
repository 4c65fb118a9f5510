#include "server/shard/shard.h"

#include <cstring>
#include <future>
#include <thread>

#include "server/shard/local_shard_link.h"
#include "tests/support/sgd_shard.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::Header;
using test::IsOk;
using testing::ElementsAre;
using testing::FloatEq;

// Two weights, a chunk each, that start as 10 and 20 in version 1.
class ShardTest : public testing::Test {
 protected:
  void Start(const std::string& setup = "") {
    shard =
        test::MakeSgdShard(2, 1, [this](const auto& report) { reports.push_back(report); }, setup);
    Push(1, 0, {10, 20});
    reports.clear();
  }

  void Push(int attempt, int base, const std::vector<float>& values, int rank = 0, int shares = 1) {
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_THAT(
          PushAndWait(*shard, Header(attempt, base, i, rank, shares), BytesOf({&values[i], 1})),
          IsOk());
    }
  }

  // Empty if the version is gone.
  std::vector<float> Pull(int version) const {
    test::VectorSink sink(2, 1);
    return *MakeLocalShardLink(shard)->Pull(version, v1::PullRequest::FORM_MASTER, sink)
               ? sink.values
               : std::vector<float>();
  }

  std::shared_ptr<Shard> shard;
  std::vector<v1::ServeRequest> reports;
};

TEST_F(ShardTest, SumsTheSharesIntoTheNextVersionAndKeepsTheCurrentOne) {
  Start();
  Push(2, 1, {1, 1}, 1, 2);
  EXPECT_TRUE(reports.empty());
  Push(2, 1, {2, 3}, 0, 2);
  EXPECT_EQ(reports.at(0).updated().squared_norm(), 25);
  EXPECT_THAT(Pull(2), ElementsAre(7, 16));
  EXPECT_THAT(Pull(1), ElementsAre(10, 20));
}

TEST_F(ShardTest, ReportsNothingOfAPushThatComesAfterItWasClosed) {
  Start("defers: true");
  Push(2, 1, {1, 1});
  EXPECT_EQ(reports.size(), 1);
  shard->Close();
  Push(3, 1, {1, 1});
  EXPECT_EQ(reports.size(), 1);
}

TEST_F(ShardTest, AChunkCanBePulledBeforeTheRestIsPushed) {
  Start();
  Push(2, 1, {4});
  EXPECT_THAT(
      test::FloatsIn(PullAndWait(*shard, 2, 0, v1::PullRequest::FORM_MASTER, [] { return true; })
                         .value_or(Bytes())),
      ElementsAre(6));
}

TEST_F(ShardTest, NamingAVersionAsTheBaseCommitsIt) {
  Start();
  Push(2, 1, {1, 1});
  Push(3, 2, {1, 1});
  EXPECT_THAT(Pull(3), ElementsAre(8, 18));
  EXPECT_TRUE(Pull(1).empty());
}

TEST_F(ShardTest, ADroppedAttemptLeavesNoTrace) {
  Start();
  Push(2, 1, {NAN, 5});
  Push(3, 1, {100}, 0, 2);
  Push(4, 1, {1, 2});
  Push(3, 1, {100, 100}, 1, 2);
  EXPECT_THAT(Pull(4), ElementsAre(9, 18));
  EXPECT_TRUE(Pull(2).empty());
}

TEST_F(ShardTest, AReplayedPushCountsOnce) {
  Start();
  Push(2, 1, {1, 1}, 0, 2);
  Push(2, 1, {1, 1}, 0, 2);
  EXPECT_TRUE(reports.empty());
  Push(2, 1, {1, 1}, 1, 2);
  EXPECT_THAT(Pull(2), ElementsAre(8, 18));
}

TEST_F(ShardTest, ChunksMayComeInAnyOrder) {
  Start();
  for (const int chunk : {1, 1, 0}) {
    ASSERT_THAT(PushAndWait(*shard, Header(2, 1, chunk), BytesOf({1})), IsOk());
  }
  EXPECT_THAT(Pull(2), ElementsAre(9, 19));
}

TEST_F(ShardTest, WithClippingItUpdatesOnceTheScaleIsKnown) {
  Start("clips: true");
  Push(2, 1, {3, 4});
  ASSERT_EQ(reports.size(), 1);
  EXPECT_EQ(reports[0].summed().squared_norm(), 25);
  for (int i = 0; i < 2; ++i) {
    shard->Obey(test::Proto<v1::ServeResponse>("clip {attempt: 2 scale: 0.2}"));
  }
  EXPECT_THAT(Pull(2), ElementsAre(FloatEq(10 - 0.6), FloatEq(20 - 0.8)));
}

TEST_F(ShardTest, AHeldVersionCanBeReadAfterTrainingHasOverwrittenIt) {
  Start();
  Push(2, 1, {1, 2});
  shard->Obey(test::Proto<v1::ServeResponse>("hold {version: 2}"));
  for (int attempt = 3; attempt < 7; ++attempt) Push(attempt, attempt - 1, {1, 1});
  const v1::ChunkState state = shard->ReadHeld(2, 1).value();
  float weight = 0;
  ASSERT_EQ(state.values().size(), sizeof weight);
  std::memcpy(&weight, state.values().data(), sizeof weight);
  EXPECT_EQ(weight, 18);
  EXPECT_THAT(state.steps(), ElementsAre(1));
  EXPECT_THAT(Pull(6), ElementsAre(5, 14));
  EXPECT_FALSE(shard->ReadHeld(6, 0).ok());
  EXPECT_FALSE(shard->ReadHeld(2, 2).ok());
}

TEST_F(ShardTest, ACheckpointCannotBeWrittenOverAJobThatTrains) {
  Start();
  Push(2, 1, {1, 2});
  EXPECT_FALSE(shard->Restore(3, 0, test::Proto<v1::ChunkState>("values: 'abcd' steps: 1")).ok());
  EXPECT_FALSE(shard->Restore(3, 0, test::Proto<v1::ChunkState>("values: 'abc' steps: 1")).ok());
  EXPECT_THAT(Pull(2), ElementsAre(9, 18));
}

// In floats, (1e8 + 1) - 1e8 is 0, and (-1e8 + 1e8) + 1 is 1.
TEST_F(ShardTest, InOrderItAddsByRankWhateverArrivesFirst) {
  Start("sums_in_order: true");
  auto last = std::async(std::launch::async, [&] { Push(2, 1, {-1e8, -1e8}, 2, 3); });
  EXPECT_EQ(last.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  Push(2, 1, {1e8, 1e8}, 0, 3);
  Push(2, 1, {1, 1}, 1, 3);
  last.get();
  EXPECT_THAT(Pull(2), ElementsAre(10, 20));
}

TEST_F(ShardTest, NoCallWaitsForAnotherWorker) {
  Start("sums_in_order: true");
  std::vector<float> pulled;
  shard->Pull(2, 0, v1::PullRequest::FORM_UPDATE,
              [&](auto chunk) { pulled = test::FloatsIn(chunk.value_or(Bytes())); });
  const auto early = std::make_shared<std::vector<float>>(1, 3);
  ASSERT_THAT(shard->Push(Header(2, 1, 0, 1, 2), BytesOf(*early), early), IsOk());
  EXPECT_EQ(early.use_count(), 2);
  EXPECT_TRUE(pulled.empty());
  Push(2, 1, {1}, 0, 2);
  EXPECT_EQ(early.use_count(), 1);
  EXPECT_THAT(pulled, ElementsAre(6));
}

TEST_F(ShardTest, WorkersOnThreadsOfTheirOwnGetEveryVersionWhole) {
  constexpr int kWorkers = 3;
  constexpr int kLast = 200;
  for (const char* setup : {"", "sums_in_order: true"}) {
    shard = test::MakeSgdShard(2, 1, [](const auto&) {}, setup);
    Push(1, 0, {10, 20});
    std::vector<std::jthread> workers;
    workers.reserve(kWorkers);
    for (int rank = 0; rank < kWorkers; ++rank) {
      workers.emplace_back([this, rank] {
        for (int attempt = 2; attempt <= kLast; ++attempt) {
          Push(attempt, attempt - 1, {1, 2}, rank, kWorkers);
          const int taken = kWorkers * (attempt - 1);
          EXPECT_THAT(Pull(attempt), ElementsAre(10 - taken, 20 - 2 * taken));
        }
      });
    }
  }
}

TEST_F(ShardTest, ADropReleasesPushesAndPullsThatWaitForADeadWorker) {
  Start("sums_in_order: true");
  auto push = std::async(std::launch::async, [&] { Push(2, 1, {1, 1}, 1, 2); });
  auto pull = std::async(std::launch::async, [&] { return Pull(2); });
  EXPECT_EQ(pull.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  shard->Obey(test::Proto<v1::ServeResponse>("drop {attempt: 2}"));
  push.get();
  EXPECT_TRUE(pull.get().empty());
  EXPECT_THAT(Pull(1), ElementsAre(10, 20));
}

TEST_F(ShardTest, AMalformedPushIsRefusedAndChangesNothing) {
  Start();
  Push(2, 1, {1});
  const std::vector<float> one = {1};
  for (const v1::PushHeader& header :
       {Header(2, 1, 2), Header(2, 1, -1), Header(2, 1, 1, 1), Header(2, 1, 1, 0, 2),
        Header(9, 7, 0), Header(9, 2, 0), Header(9, 0, 0)}) {
    EXPECT_FALSE(PushAndWait(*shard, header, BytesOf(one)).ok()) << header.DebugString();
  }
  EXPECT_FALSE(PushAndWait(*shard, Header(2, 1, 1), BytesOf({1, 2})).ok());
  ASSERT_THAT(PushAndWait(*shard, Header(2, 1, 1), BytesOf(one)), IsOk());
  EXPECT_THAT(Pull(2), ElementsAre(9, 19));
}

}  // namespace
}  // namespace gradsum
