#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>

#include <future>
#include <numeric>

#include <absl/time/clock.h>

#include "common/base/process_setup.h"
#include "common/rpc/grpc_shard_link.h"
#include "common/rpc/handover.h"
#include "common/rpc/shared_shard_link.h"
#include "server/rpc/listener.h"
#include "server/rpc/shard_service.h"
#include "tests/support/sgd_shard.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::FailsWith;
using test::Header;
using test::IsOk;

constexpr int64_t kChunk = 100;
constexpr int kChunks = 40;
constexpr int64_t kSize = kChunk * kChunks;

// A worker's memory: a gradient of 0, 1, 2 and so on, and then room for the weights.
struct Worker final : ChunkSink {
  Worker() { std::iota(gradient.begin(), gradient.end(), 0); }

  MutableBytes PlaceFor(int64_t chunk) override {
    return MutableBytesOf(weights.subspan(chunk * kChunk, kChunk));
  }
  absl::Status Filled(int64_t /*chunk*/) override { return absl::OkStatus(); }

  absl::Status Push(int attempt, int base, int chunks = kChunks) const {
    absl::Status status;
    for (int i = 0; i < chunks; ++i) {
      status.Update(
          link->Push(Header(attempt, base, i), BytesOf(gradient.subspan(i * kChunk, kChunk))));
    }
    return status;
  }
  std::future<absl::StatusOr<bool>> StartPull(int version) {
    return std::async(std::launch::async, [=, this] {
      return link->Pull(version, v1::PullRequest::FORM_MASTER, *this);
    });
  }

  std::shared_ptr<SharedMemory> memory = *SharedMemory::Map(*NewMemoryFile(), 8 * kSize);
  absl::Span<float> gradient{reinterpret_cast<float*>(memory->bytes().data()), kSize};
  absl::Span<float> weights{gradient.end(), kSize};
  std::unique_ptr<ShardLink> link;
};

class SharedServiceTest : public testing::Test {
 protected:
  void SetUp() override {
    SetUpProcess();
    listener =
        *Listener::Start({"127.0.0.1"}, {}, {MakeShardService({.find = [this] { return shard; }})});
    ASSERT_THAT(Connect(worker), IsOk());
    ASSERT_THAT(worker.Push(1, 0), IsOk());
    ASSERT_TRUE(*worker.StartPull(1).get());
  }

  absl::Status Connect(Worker& one, uint64_t incarnation = 0) const {
    const ShardContact contact = {listener->address(), {}, incarnation};
    one.link = MakeSharedShardLink(contact, shard->layout(), 0, one.memory,
                                   MakeGrpcShardLink(contact, shard->layout(), 0, one.memory));
    return one.link->Connect(absl::Seconds(30));
  }

  const std::shared_ptr<Shard> shard = test::MakeSgdShard(kSize, kChunk, [](const auto&) {});
  std::unique_ptr<Listener> listener;
  Worker worker;
};

TEST_F(SharedServiceTest, AShardOnThisHostWorksInTheWorkersMemory) {
  EXPECT_FALSE(worker.link->uses_network());
  EXPECT_TRUE(worker.weights == worker.gradient);
  auto pull = worker.StartPull(2);
  EXPECT_THAT(worker.Push(2, 1), IsOk());
  EXPECT_TRUE(*pull.get());
  EXPECT_THAT(worker.weights, testing::Each(0));
}

TEST_F(SharedServiceTest, APullOfADroppedAttemptEndsAndTheLinkGoesOn) {
  auto pull = worker.StartPull(2);
  EXPECT_THAT(worker.Push(2, 1, 20), IsOk());
  EXPECT_THAT(worker.Push(3, 1), IsOk());
  EXPECT_FALSE(*pull.get());
  EXPECT_TRUE(*worker.StartPull(3).get());
  EXPECT_THAT(worker.weights, testing::Each(0));
}

TEST_F(SharedServiceTest, APlaceOutsideTheMemoryEndsOnlyThatWorkersLink) {
  for (const int64_t offset : {int64_t{-4}, 8 * kSize - 4}) {
    Worker pusher;
    ASSERT_THAT(Connect(pusher), IsOk());
    pusher.link->Push(Header(2, 1, 0), {pusher.memory->bytes().data() + offset, 4 * kChunk})
        .IgnoreError();
    EXPECT_THAT(pusher.StartPull(2).get(),
                FailsWith(absl::StatusCode::kOutOfRange, "outside its memory"));
  }
  Worker puller;
  ASSERT_THAT(Connect(puller), IsOk());
  puller.weights.remove_prefix(1);
  EXPECT_FALSE(puller.StartPull(1).get().ok());

  EXPECT_THAT(worker.Push(2, 1), IsOk());
  EXPECT_TRUE(*worker.StartPull(2).get());
}

TEST_F(SharedServiceTest, AWorkerFromAnotherIncarnationIsFencedOff) {
  Worker stale;
  EXPECT_THAT(Connect(stale, 7), FailsWith(absl::StatusCode::kUnavailable, "started over"));
}

TEST_F(SharedServiceTest, EitherSideClosingReleasesABlockedPull) {
  Worker other;
  ASSERT_THAT(Connect(other), IsOk());
  auto first = worker.StartPull(2);
  auto second = other.StartPull(2);
  worker.link->Close();
  EXPECT_FALSE(first.get().ok());
  listener.reset();
  EXPECT_FALSE(second.get().ok());
}

TEST_F(SharedServiceTest, TheMemoryIsReturnedOnlyOnceTheShardHasStoppedServing) {
  ASSERT_NE(flock(worker.memory->fd(), LOCK_EX | LOCK_NB), 0);
  auto returned = std::async(std::launch::async, AwaitMemoryReturned, worker.memory->fd());
  worker.link->Close();
  ASSERT_EQ(returned.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  EXPECT_THAT(returned.get(), IsOk());
  EXPECT_THAT(Connect(worker), IsOk());
  EXPECT_FALSE(worker.link->uses_network());
}

TEST(SharedMemory, AFileThatCouldShrinkIsRefused) {
  EXPECT_THAT(SharedMemory::Map(UniqueFd(memfd_create("unsealed", MFD_ALLOW_SEALING)), 4096),
              FailsWith(absl::StatusCode::kPermissionDenied, "shrink"));
}

TEST(Handover, IsRefusedBetweenUsers) {
  if (geteuid() != 0) GTEST_SKIP() << "acting as another user needs root";
  const HandoverSocket socket = *HandoverSocket::Listen();
  const UniqueFd memory = *NewMemoryFile();
  ASSERT_EQ(seteuid(65534), 0);
  const auto as_another = HandOverMemory(socket.name(), memory.get());
  const HandoverSocket anothers = *HandoverSocket::Listen();
  const auto to_another = HandOverMemory(anothers.name(), memory.get());
  ASSERT_EQ(seteuid(0), 0);

  EXPECT_THAT(as_another, FailsWith(absl::StatusCode::kPermissionDenied, "another user"));
  ASSERT_THAT(to_another, IsOk());
  int looks = 0;
  EXPECT_FALSE(anothers.Receive([&] { return ++looks > 3; }).ok());
}

}  // namespace
}  // namespace gradsum
