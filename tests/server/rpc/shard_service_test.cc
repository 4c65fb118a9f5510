#include "server/rpc/shard_service.h"

#include <future>
#include <numeric>

#include <absl/time/clock.h>

#include "common/rpc/control_stream.h"
#include "common/rpc/grpc_shard_link.h"
#include "server/rpc/coordinator_service.h"
#include "server/rpc/listener.h"
#include "tests/support/sgd_shard.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::FailsWith;
using test::Header;
using test::IsOk;

constexpr int64_t kChunk = 1 << 16;
constexpr int kChunks = 24;

template <typename Condition>
bool Eventually(Condition condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (!condition() && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
  return condition();
}

class ShardServiceTest : public testing::Test {
 protected:
  void SetUp() override {
    std::iota(values.begin(), values.end(), 0);
    shard = test::MakeSgdShard(kChunks * kChunk, kChunk, [](const auto& /*report*/) {});
    listener =
        *Listener::Start({"127.0.0.1"}, {}, {MakeShardService({.find = [this] { return shard; }})});
    link = Link();
    ASSERT_THAT(link->Connect(absl::Seconds(30)), IsOk());
    ASSERT_THAT(Push(1, 0, 0, kChunks), IsOk());
    // A push gets no answer. Like the coordinator, wait for the version before building on it.
    ASSERT_TRUE(*StartPull(1).get());
    sink.filled = 0;
  }
  void TearDown() override { shard->Close(); }

  std::unique_ptr<ShardLink> Link(uint64_t incarnation = 0, int connections = 1) const {
    return MakeGrpcShardLink({listener->address(), {}, incarnation}, shard->layout(), 0, nullptr,
                             connections);
  }
  absl::Status Push(int attempt, int base, int first, int end) {
    for (int chunk = first; chunk < end; ++chunk) {
      absl::Status status =
          link->Push(Header(attempt, base, chunk), BytesOf({&values[chunk * kChunk], kChunk}));
      if (!status.ok()) return status;
    }
    return absl::OkStatus();
  }
  std::future<absl::StatusOr<bool>> StartPull(int version) {
    return std::async(std::launch::async, [=, this] {
      return link->Pull(version, v1::PullRequest::FORM_MASTER, sink);
    });
  }

  std::vector<float> values = std::vector<float>(kChunks * kChunk);
  test::VectorSink sink{kChunks * kChunk, kChunk};
  std::shared_ptr<Shard> shard;
  std::unique_ptr<Listener> listener;
  std::unique_ptr<ShardLink> link;
};

TEST_F(ShardServiceTest, WeightsComeBackWhileTheGradientIsStillBeingPushed) {
  EXPECT_EQ(sink.values, values);
  auto pull = StartPull(2);
  EXPECT_THAT(Push(2, 1, 0, 3), IsOk());
  EXPECT_TRUE(Eventually([&] { return sink.filled == 3; }));
  EXPECT_THAT(Push(2, 1, 3, kChunks), IsOk());
  EXPECT_TRUE(*pull.get());
  EXPECT_EQ(sink.values, std::vector<float>(values.size()));
}

TEST_F(ShardServiceTest, APullOfADroppedAttemptEndsAndTheLinkGoesOn) {
  auto pull = StartPull(2);
  EXPECT_THAT(Push(2, 1, 0, 3), IsOk());
  EXPECT_THAT(Push(3, 1, 0, kChunks), IsOk());
  EXPECT_FALSE(*pull.get());
  EXPECT_TRUE(*StartPull(3).get());
}

TEST_F(ShardServiceTest, SeveralConnectionsCarryTheSameSteps) {
  std::ranges::fill(sink.values, -1);
  link = Link(/*incarnation=*/0, /*connections=*/5);
  ASSERT_THAT(link->Connect(absl::Seconds(30)), IsOk());
  ASSERT_TRUE(*StartPull(1).get());
  EXPECT_EQ(sink.values, values);
  auto dropped = StartPull(2);
  EXPECT_THAT(Push(2, 1, 0, 3), IsOk());
  auto first_half = std::async(std::launch::async, [&] { return Push(3, 1, 0, kChunks / 2); });
  EXPECT_THAT(Push(3, 1, kChunks / 2, kChunks), IsOk());
  EXPECT_THAT(first_half.get(), IsOk());
  EXPECT_FALSE(*dropped.get());
  EXPECT_TRUE(*StartPull(3).get());
  EXPECT_EQ(sink.values, std::vector<float>(values.size()));
}

TEST(ShardService, AWorkerThatMustWaitItsTurnDoesNotFillTheShardsMemory) {
  // 128 MiB, which is far more than HTTP/2 and TCP take in for a reader that has stopped.
  constexpr int kMany = 512;
  auto shard = test::MakeSgdShard(
      kMany * kChunk, kChunk, [](const auto& /*report*/) {}, "sums_in_order: true");
  const std::vector<float> ones(kChunk, 1);
  for (int chunk = 0; chunk < kMany; ++chunk) {
    ASSERT_THAT(PushAndWait(*shard, Header(1, 0, chunk), BytesOf(ones)), IsOk());
  }
  const auto listener =
      *Listener::Start({"127.0.0.1"}, {}, {MakeShardService({.find = [&] { return shard; }})});
  const auto link = MakeGrpcShardLink({listener->address()}, shard->layout(), 0, nullptr);
  ASSERT_THAT(link->Connect(absl::Seconds(30)), IsOk());
  std::atomic<int> pushed = 0;
  auto second = std::async(std::launch::async, [&] {
    for (; pushed < kMany; ++pushed) {
      EXPECT_THAT(link->Push(Header(2, 1, pushed, /*rank=*/1, /*shares=*/2), BytesOf(ones)),
                  IsOk());
    }
  });
  EXPECT_EQ(second.wait_for(std::chrono::seconds(1)), std::future_status::timeout);
  EXPECT_LT(pushed, kMany / 2);
  for (int chunk = 0; chunk < kMany; ++chunk) {
    EXPECT_THAT(PushAndWait(*shard, Header(2, 1, chunk, 0, 2), BytesOf(ones)), IsOk());
  }
  test::VectorSink sink(kMany * kChunk, kChunk);
  EXPECT_TRUE(*link->Pull(2, v1::PullRequest::FORM_MASTER, sink));
  EXPECT_EQ(std::ranges::count(sink.values, -1), kMany * kChunk);
  shard->Close();
}

TEST_F(ShardServiceTest, TheListenerStopsWhileAPullWaits) {
  auto pull = StartPull(2);
  EXPECT_THAT(Push(2, 1, 0, 1), IsOk());
  EXPECT_TRUE(Eventually([&] { return sink.filled == 1; }));
  listener.reset();
  EXPECT_FALSE(pull.get().ok());
}

TEST_F(ShardServiceTest, ABadPeerGetsAnErrorAndTheOthersGoOn) {
  const auto bad = Link();
  ASSERT_THAT(bad->Connect(absl::Seconds(30)), IsOk());
  EXPECT_THAT(bad->CheckPushes(), IsOk());
  // It may be the step's last push, so the error must show without another.
  absl::Status status = bad->Push(Header(2, 1, 0), BytesOf({1, 2}));
  EXPECT_TRUE(Eventually([&] { return !(status = bad->CheckPushes()).ok(); }));
  EXPECT_THAT(status, FailsWith(absl::StatusCode::kDataLoss, "size of its chunk"));
  EXPECT_THAT(Push(2, 1, 0, kChunks), IsOk());
  EXPECT_TRUE(*StartPull(2).get());
}

TEST_F(ShardServiceTest, AWorkerFromAnotherIncarnationIsFencedOff) {
  const auto stale = Link(/*incarnation=*/7);
  const auto fenced = FailsWith(absl::StatusCode::kUnavailable, "started over");
  EXPECT_THAT(stale->Connect(absl::Seconds(30)), fenced);
  absl::Status status;
  EXPECT_TRUE(Eventually([&] {
    return !(status = stale->Push(Header(9, 1, 0), BytesOf({values.data(), kChunk}))).ok();
  }));
  EXPECT_THAT(status, fenced);
  EXPECT_THAT(Push(2, 1, 0, kChunks), IsOk());
  EXPECT_TRUE(*StartPull(2).get());
}

TEST_F(ShardServiceTest, CloseReleasesABlockedPull) {
  auto pull = StartPull(2);
  link->Close();
  EXPECT_FALSE(pull.get().ok());
}

TEST(Listener, ASecondOneOnThePortFailsAlsoByTheNameLocalhost) {
  const auto start = [](const Address& address) {
    return Listener::Start(address, {}, {MakeShardService({})});
  };
  const auto first = start({"localhost"});
  ASSERT_THAT(first, IsOk());
  for (const char* host : {"localhost", "127.0.0.1"}) {
    EXPECT_THAT(start({host, (*first)->address().port}),
                FailsWith(absl::StatusCode::kUnavailable, "in use"));
  }
}

// With gRPC's defaults, the server hangs up on the third ping of a silent stream.
TEST(Keepalive, ASilentStreamOutlivesManyPings) {
  const Network network = {.peer_timeout = absl::Seconds(3)};
  const MemberHandlers echo = {.worker = [](auto& stream) {
    for (v1::WorkRequest request; stream.Read(request);) stream.Write(v1::WorkResponse());
  }};
  const auto listener =
      *Listener::Start({"127.0.0.1"}, network, {MakeCoordinatorService(echo, {})});
  const auto stream = OpenWorkStream({listener->address(), network});
  auto answered = std::async(std::launch::async, [&] {
    v1::WorkResponse response;
    return stream->Read(response);
  });
  absl::SleepFor(1.5 * network.peer_timeout);
  EXPECT_TRUE(stream->Write(v1::WorkRequest()));
  EXPECT_TRUE(answered.get());
}

}  // namespace
}  // namespace gradsum
