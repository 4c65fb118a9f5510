#include "server/rpc/shard_service.h"

#include <future>
#include <numeric>

#include <absl/synchronization/notification.h>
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
    shard = test::MakeSgdShard(kChunks * kChunk, kChunk, [this](const auto& /*report*/) {
      if (stall) resume.WaitForNotificationWithTimeout(absl::Seconds(60));
    });
    listener =
        *Listener::Start({"127.0.0.1"}, {}, {MakeShardService({.find = [this] { return shard; }})});
    link = Link();
    ASSERT_THAT(link->Connect(absl::Seconds(30)), IsOk());
    ASSERT_THAT(Push(1, 0, 0, kChunks), IsOk());
  }
  void TearDown() override { shard->Close(); }

  std::unique_ptr<ShardLink> Link(uint64_t incarnation = 0) const {
    return MakeGrpcShardLink({listener->address(), {}, incarnation}, shard->layout(), 0, nullptr);
  }
  absl::Status Push(int attempt, int base, int first, int end) {
    for (int chunk = first; chunk < end; ++chunk, ++pushed) {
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
  std::atomic<int> pushed = 0;
  std::atomic<bool> stall = false;
  absl::Notification resume;
  std::shared_ptr<Shard> shard;
  std::unique_ptr<Listener> listener;
  std::unique_ptr<ShardLink> link;
};

TEST_F(ShardServiceTest, WeightsComeBackWhileTheGradientIsStillBeingPushed) {
  ASSERT_TRUE(*StartPull(1).get());
  EXPECT_EQ(sink.values, values);
  sink.filled = 0;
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

TEST_F(ShardServiceTest, AStalledShardHoldsItsWorkerToOneWindow) {
  ASSERT_TRUE(*StartPull(1).get());
  stall = true;
  ASSERT_THAT(Push(2, 1, 0, kChunks), IsOk());
  pushed = 0;
  auto push = std::async(std::launch::async, [&] { return Push(3, 2, 0, kChunks); });
  EXPECT_TRUE(Eventually([&] { return pushed > 0; }));
  EXPECT_EQ(push.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  EXPECT_LE(pushed, PushWindow(4 * kChunk, 1));
  resume.Notify();
  EXPECT_THAT(push.get(), IsOk());
}

TEST_F(ShardServiceTest, ABadPeerGetsAnErrorAndTheOthersGoOn) {
  const auto bad = Link();
  ASSERT_THAT(bad->Connect(absl::Seconds(30)), IsOk());
  absl::Status status;
  EXPECT_TRUE(
      Eventually([&] { return !(status = bad->Push(Header(2, 1, 0), BytesOf({1, 2}))).ok(); }));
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
