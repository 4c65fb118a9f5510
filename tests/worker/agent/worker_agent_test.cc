#include "worker/agent/worker_agent.h"

#include <future>
#include <thread>

#include "common/base/blocking_queue.h"
#include "server/shard/local_shard_link.h"
#include "tests/support/sgd_shard.h"
#include "tests/support/status_matchers.h"
#include "worker/client/parameter_client.h"

namespace gradsum {
namespace {

using test::Proto;
using testing::Each;

constexpr int kSize = 8;
constexpr int kChunkSize = 2;

struct VectorStaging final : StagingArea {
  std::shared_ptr<SharedMemory> memory() const override { return nullptr; }
  Bytes Outgoing(int /*bucket*/, Extent chunk, Format /*format*/) override {
    return BytesOf(absl::MakeConstSpan(outgoing).subspan(chunk.begin, chunk.size));
  }
  MutableBytes Incoming(Extent chunk, Format /*format*/) override {
    return MutableBytesOf(absl::MakeSpan(incoming).subspan(chunk.begin, chunk.size));
  }
  void Adopt(bool /*as_update*/) override {}

  std::vector<float> outgoing = std::vector<float>(kSize);
  std::vector<float> incoming = std::vector<float>(kSize);
};

// It takes every push, and says only later that it has lost them.
struct LosingLink final : ShardLink {
  absl::Status Connect(absl::Duration /*timeout*/) override { return absl::OkStatus(); }
  absl::Status Push(v1::PushHeader /*header*/, Bytes /*values*/) override {
    return absl::OkStatus();
  }
  absl::Status CheckPushes() override { return absl::UnavailableError("connection reset"); }
  absl::StatusOr<bool> Pull(uint64_t /*version*/, PullForm /*form*/, ChunkSink& /*sink*/) override {
    return false;
  }
  void Close() override {}
};

// The real agent and the real client's threads, with a device that starts at 100 and whose gradient
// is always 1. The test plays the coordinator.
class TestWorker final : public WorkerIo {
 public:
  explicit TestWorker(std::shared_ptr<Shard> shard) : shard(std::move(shard)) {}

  // Runs the agent until it next tells the coordinator something.
  v1::WorkRequest Answer() {
    while (sent.empty()) agent.Handle(inbox_.Pop().value_or(AskedToLeave()));
    v1::WorkRequest request = sent.front();
    sent.pop_front();
    return request;
  }
  template <typename... Pieces>
  v1::WorkRequest Ask(const Pieces&... order) {
    agent.Handle(Proto<v1::WorkResponse>(order...));
    return Answer();
  }
  v1::WorkRequest Step(int attempt, int base, int rank = 0, int shares = 1) {
    return Ask("assignment {attempt: ", attempt, " base: ", base, " rank: ", rank,
               " shares: ", shares, " pulls_update: true devices {range {end: 1}}}");
  }
  // Returns its description.
  v1::Description JoinAndSetUp() {
    agent.Join();
    Answer();
    v1::Description description = Ask("job {}").loaded();
    EXPECT_TRUE(
        Ask("setup {partition {", test::FlatPartition({kSize}, 1, kChunkSize).DebugString(), "}}")
            .has_done());
    return description;
  }
  bool CanReattachAfter(Termination termination) {
    agent.Handle(std::move(termination));
    return agent.ending().value_or(WorkerEnding()).can_reattach;
  }

  void ToCoordinator(v1::WorkRequest request) override { sent.push_back(std::move(request)); }
  void ToDevice(int /*rank*/, const v1::DeviceOrder& order) override {
    const auto say = [&](const char* text) {
      inbox_.Push(FromDevice{0, Proto<v1::DeviceEvent>(text)});
    };
    if (order.has_load()) ++loads;
    if (order.has_load()) say("loaded {description {untrained_hashes: [5, 6]}}");
    if (order.has_setup()) say("done {}");
    if (order.work().load_weights()) weights = staging_->incoming;
    if (!order.has_upload() && !order.has_work()) return;
    std::ranges::fill(staging_->outgoing, order.has_upload() ? 100 : 1);
    say("bucket {used: '\\1' lr_factor: 1}");
    say("report {}");
  }
  absl::StatusOr<std::unique_ptr<ShardClient>> Connect(const v1::Job& /*job*/,
                                                       const v1::WorkerSetup& setup) override {
    const Layout layout = Layout::Create(setup.partition()).value();
    std::vector<std::unique_ptr<ShardLink>> links;
    links.push_back(shard ? MakeLocalShardLink(shard) : std::make_unique<LosingLink>());
    return std::make_unique<ParameterClient>(
        ParameterClient::Options{.layout = layout,
                                 .buckets = layout.Buckets(kSize),
                                 .staging = staging_,
                                 .emit = [this](auto event) { inbox_.Push(std::move(event)); }},
        std::move(links),
        std::make_unique<RowClient>(layout, v1::Schema(),
                                    std::map<int, std::unique_ptr<RowLink>>()),
        timeline_);
  }
  void AllowExchanges(bool /*allowed*/) override {}
  int64_t Now() override { return 0; }
  double EndSpan(const char* /*name*/, int64_t /*begin*/) override { return 0; }

 private:
  BlockingQueue<AgentEvent> inbox_;
  Timeline timeline_;
  const std::shared_ptr<VectorStaging> staging_ = std::make_shared<VectorStaging>();

 public:
  // With none, the worker gets a LosingLink.
  std::shared_ptr<Shard> shard;
  std::deque<v1::WorkRequest> sent;
  std::vector<float> weights;
  int loads = 0;
  WorkerAgent agent{{.hello = Proto<v1::WorkerHello>("devices: 'cpu 0'")}, *this};
};

TEST(WorkerAgent, APushThatIsLostAfterItWasSentIsAFault) {
  TestWorker worker(nullptr);
  worker.JoinAndSetUp();
  EXPECT_TRUE(worker.Ask("upload {attempt: 1}").has_report());
  EXPECT_EQ(worker.Answer().fault().message(), "connection reset");
}

// A shard of which version 1 is uploaded.
class WorkerAgentTest : public testing::Test {
 protected:
  WorkerAgentTest() {
    worker.JoinAndSetUp();
    EXPECT_TRUE(worker.Ask("upload {attempt: 1}").has_report());
    updates.Pop();
  }

  BlockingQueue<v1::ServeRequest> updates;
  TestWorker worker{
      test::MakeSgdShard(kSize, kChunkSize, [this](auto& one) { updates.Push(one); })};
  const Termination rollback = {absl::UnavailableError("lost a shard"), /*rejoin=*/true};
};

TEST_F(WorkerAgentTest, TwoWorkersOnThreadsComputeEachStepOnTheCommittedWeights) {
  TestWorker other(worker.shard);
  other.JoinAndSetUp();
  for (int attempt = 2; attempt < 100; ++attempt) {
    const auto second =
        std::async(std::launch::async, [&] { other.Step(attempt, attempt - 1, 1, 2); });
    ASSERT_EQ(worker.Step(attempt, attempt - 1, 0, 2).report().attempt(), attempt);
    second.wait();
    ASSERT_EQ(updates.Pop().value_or(v1::ServeRequest()).updated().attempt(), attempt);
    ASSERT_THAT(worker.weights, Each(100 - 2 * (attempt - 2)));
    ASSERT_EQ(other.weights, worker.weights);
  }
}

TEST_F(WorkerAgentTest, ItSaysThatItIsFreeIfTheBaseIsGone) {
  worker.shard->Obey(Proto<v1::ServeResponse>("drop {attempt: 7}"));
  EXPECT_EQ(worker.Step(8, 7).redo().attempt(), 8);
  EXPECT_TRUE(worker.Step(9, 1).has_report());
}

TEST_F(WorkerAgentTest, ItReattachesWithoutLoadingAndDisownsTheTensorsThatHaveChanged) {
  worker.agent.Handle(Proto<v1::WorkResponse>("state {pieces {tensor: 1 data: 'x'}}"));
  worker.Step(2, 1);
  ASSERT_TRUE(worker.CanReattachAfter(rollback));
  EXPECT_THAT(worker.JoinAndSetUp().untrained_hashes(), testing::ElementsAre(5, 0));
  EXPECT_EQ(worker.loads, 1);
}

TEST_F(WorkerAgentTest, ItDoesNotReattachWithAnAttributeThatMayHaveBeenRolledBack) {
  worker.agent.Handle(Proto<v1::WorkResponse>("state {pieces {attribute: 'count' data: '3'}}"));
  EXPECT_FALSE(worker.CanReattachAfter(rollback));
}

TEST_F(WorkerAgentTest, ItBlamesTheTaskForADevicesFailureAndItselfForALostDevice) {
  worker.agent.Handle(FromDevice{0, Proto<v1::DeviceEvent>("failure {code: 3 message: 'bad'}")});
  EXPECT_EQ(worker.Answer().failure().message(), "cpu 0: bad");
  EXPECT_FALSE(worker.CanReattachAfter(rollback));
  TestWorker other(worker.shard);
  other.JoinAndSetUp();
  other.agent.Handle(DeviceFault{absl::AbortedError("lost cpu 0")});
  EXPECT_EQ(other.Answer().fault().message(), "lost cpu 0");
}

}  // namespace
}  // namespace gradsum
