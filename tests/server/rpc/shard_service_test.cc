#include "server/rpc/shard_service.h"

#include <future>
#include <numeric>

#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>

#include "common/wire/control_stream.h"
#include "common/wire/grpc_shard_link.h"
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
    listener = *Listener::Start({"127.0.0.1"}, {MakeShardService([this] { return shard; })});
    link = MakeGrpcShardLink(listener->address(), shard->layout(), 0, nullptr);
    ASSERT_THAT(Push(1, 0, 0, kChunks), IsOk());
  }
  void TearDown() override { shard->Close(); }

  absl::Status Push(int attempt, int base, int first, int end) {
    for (int chunk = first; chunk < end; ++chunk, ++pushed) {
      absl::Status status =
          link->Push(Header(attempt, base, chunk), {&values[chunk * kChunk], kChunk});
      if (!status.ok()) return status;
    }
    return absl::OkStatus();
  }
  std::future<absl::StatusOr<bool>> StartPull(int version) {
    return std::async(std::launch::async, [=, this] { return link->Pull(version, sink); });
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
  EXPECT_LE(pushed, PushWindow(kChunk, 1));
  resume.Notify();
  EXPECT_THAT(push.get(), IsOk());
}

TEST_F(ShardServiceTest, ABadPeerGetsAnErrorAndTheOthersGoOn) {
  const auto bad = MakeGrpcShardLink(listener->address(), shard->layout(), 0, nullptr);
  absl::Status status;
  EXPECT_TRUE(Eventually([&] { return !(status = bad->Push(Header(2, 1, 0), {1, 2})).ok(); }));
  EXPECT_THAT(status, FailsWith(absl::StatusCode::kUnavailable, "size of its chunk"));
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
    return Listener::Start(address, {MakeShardService(nullptr)});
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
  const absl::Duration keepalive = absl::Milliseconds(500);
  const MemberHandlers echo = {.worker = [](auto& stream) {
    for (v1::WorkRequest request; stream.Read(request);) stream.Write(v1::WorkResponse());
  }};
  const auto listener = *Listener::Start({"127.0.0.1"}, {MakeCoordinatorService(echo)}, keepalive);
  const auto stream = OpenWorkStream(MakeChannel(listener->address(), keepalive));
  auto answered = std::async(std::launch::async, [&] {
    v1::WorkResponse response;
    return stream->Read(response);
  });
  absl::SleepFor(8 * keepalive);
  EXPECT_TRUE(stream->Write(v1::WorkRequest()));
  EXPECT_TRUE(answered.get());
}

}  // namespace
}  // namespace gradsum
