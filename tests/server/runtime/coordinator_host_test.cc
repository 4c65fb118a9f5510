#include "server/runtime/coordinator_host.h"

#include <atomic>
#include <future>
#include <mutex>
#include <sstream>
#include <thread>
#include <vector>

#include <absl/time/clock.h>
#include <nlohmann/json.hpp>

#include "common/base/pipe.h"
#include "common/protocol/shares.h"
#include "server/consistency/choose_policy.h"
#include "tests/support/protos.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/status_matchers.h"

namespace gradsum::test {
namespace {

using WorkerEnd = PipeEnd<v1::WorkResponse, v1::WorkRequest>;
using ShardEnd = PipeEnd<v1::ServeResponse, v1::ServeRequest>;

constexpr int kSteps = 200;
constexpr int kBadStep = 70;
constexpr absl::Duration kDeadline = absl::Seconds(60);

v1::WorkRequest Hello() {
  return Proto<v1::WorkRequest>("hello {protocol: ", kProtocolVersion, " devices: 'cpu 0'}");
}

// A host for three workers and a shard. As in the server, a thread serves each and another ticks.
class CoordinatorHostTest : public testing::Test {
 protected:
  void TearDown() override { HangUpAll(); }

  template <typename End>
  End& Connect() {
    const auto end = std::make_shared<End>();
    const std::lock_guard lock(mutex_);
    hang_ups_.emplace_back([end] { end->Close(); });
    servers_.emplace_back([this, stream = end->OtherEnd()] {
      if constexpr (std::is_same_v<End, WorkerEnd>) {
        host_.ServeWorker(*stream);
      } else if (v1::ServeRequest first; stream->Read(first)) {
        host_.ServeShard(*stream, first);
      }
      stream->Close();
    });
    return *end;
  }

  // Returns the last message. `misdeed` takes the place of its work in kBadStep.
  v1::WorkResponse Work(ShardEnd& shard, void (*misdeed)(WorkerEnd&)) {
    WorkerEnd& end = Connect<WorkerEnd>();
    const auto send = [&](const auto&... text) { end.Write(Proto<v1::WorkRequest>(text...)); };
    const auto push = [&](uint64_t attempt) {
      shard.Write(Proto<v1::ServeRequest>("updated {attempt: ", attempt, "}"));
    };
    end.Write(Hello());
    v1::WorkResponse told;
    while (end.Read(told) && !told.has_stop()) {
      const v1::Assignment& work = told.assignment();
      if (told.has_job()) {
        send("loaded {schema {parameters {names: 'w' dtype: DTYPE_F32}} train {size: 120}}");
      } else if (told.has_setup()) {
        send("done {}");
      } else if (told.has_upload()) {
        push(told.upload().attempt());
        send("report {attempt: ", told.upload().attempt(), "}");
      } else if (misdeed != nullptr && work.step() == kBadStep) {
        misdeed(end);
      } else if (told.has_assignment()) {
        if (work.rank() == 0) push(work.attempt());
        send("report {attempt: ", work.attempt(), " samples: ", SizeOf(work.devices(0).range()),
             "}");
      }
    }
    // Relaxed, so that it hides no race from TSan.
    if (told.has_stop()) workers_stopped_.fetch_add(1, std::memory_order_relaxed);
    end.Close();
    return told;
  }

  v1::ServeResponse Serve(ShardEnd& end) {
    end.Write(Proto<v1::ServeRequest>("hello {protocol: ", kProtocolVersion, "}"));
    v1::ServeResponse told;
    while (end.Read(told) && !told.has_stop()) {
      if (told.has_setup()) end.Write(Proto<v1::ServeRequest>("done {}"));
      if (told.has_hold()) {
        end.Write(Proto<v1::ServeRequest>("held {number: ", told.hold().number(), "}"));
      }
    }
    EXPECT_EQ(workers_stopped_.load(std::memory_order_relaxed), 2) << "workers go first";
    end.Close();
    return told;
  }

  // Expects the job to lose the one worker that does `misdeed`, and nothing else.
  void TrainDespite(void (*misdeed)(WorkerEnd&)) {
    ShardEnd& shard_end = Connect<ShardEnd>();
    auto shard = std::async(std::launch::async, [&] { return Serve(shard_end); });
    auto bad = std::async(std::launch::async, [&] { return Work(shard_end, misdeed); });
    std::vector<std::future<v1::WorkResponse>> good(2);
    for (auto& worker : good) {
      worker = std::async(std::launch::async, [&] { return Work(shard_end, nullptr); });
    }

    std::vector<int64_t> checkpoints;
    auto next = host_.AwaitIoRequest();
    for (; std::holds_alternative<IoRequest>(next); next = host_.AwaitIoRequest()) {
      if (const auto* write = std::get_if<WriteCheckpoint>(&std::get<IoRequest>(next))) {
        checkpoints.push_back(write->checkpoint.position().steps());
        host_.OnCheckpointEnded(absl::OkStatus());
      } else if (std::holds_alternative<SaveModel>(std::get<IoRequest>(next))) {
        EXPECT_THAT(host_.FlushLog(), IsOk());
        host_.End({});
      }
    }
    host_.SendOff(std::get<Termination>(next), kDeadline);

    EXPECT_THAT(checkpoints, testing::ElementsAre(50, 100, 150, 200));
    EXPECT_EQ(shard.get().ShortDebugString(), "stop { }");
    for (auto& worker : good) EXPECT_EQ(worker.get().ShortDebugString(), "stop { }");
    EXPECT_EQ(bad.get().assignment().step(), kBadStep);
    std::istringstream log(ReadFile(folder_.path() / "log"));
    int steps = 0;
    for (std::string text; std::getline(log, text); ++steps) {
      const auto line = nlohmann::json::parse(text);
      ASSERT_TRUE(line["step"] == steps + 1 && line["samples"] == 12 &&
                  line["workers"] == (steps < kBadStep ? 3 : 2))
          << text;
    }
    EXPECT_EQ(steps, kSteps);
  }

  ScratchDir folder_;
  CoordinatorHost host_{
      std::make_unique<Coordinator>(Proto<v1::Job>("optimizer {} batch_size: 12 steps: ", kSteps,
                                                   " checkpoint {enabled: true every_steps: 50}"),
                                    CoordinatorOptions{.min_workers = 3}, MakeSyncPolicy()),
      [this](const TrainingBegins&) {
        return RunLogs(MetricsLog::Open(folder_.path() / "log").value(),
                       EventFiles(folder_.path()));
      }};

 private:
  void HangUpAll() {
    const std::lock_guard lock(mutex_);
    for (const auto& hang_up : hang_ups_) hang_up();
  }

  // At the deadline it releases every wait in the test.
  void KeepTicking(const std::stop_token& stop) {
    for (const absl::Time end = absl::Now() + kDeadline; absl::Now() < end;) {
      if (stop.stop_requested()) return;
      host_.Tick();
      absl::SleepFor(absl::Milliseconds(1));
    }
    ADD_FAILURE() << "the test was still waiting after " << kDeadline;
    host_.End({absl::DeadlineExceededError("the test is stuck")});
    HangUpAll();
  }

  std::atomic<int> workers_stopped_ = 0;
  std::mutex mutex_;
  std::vector<std::function<void()>> hang_ups_;
  std::vector<std::jthread> servers_;
  std::jthread ticker_{[this](const std::stop_token& stop) { KeepTicking(stop); }};
};

TEST_F(CoordinatorHostTest, RedoesTheStepOfAWorkerThatHangsUp) {
  TrainDespite([](WorkerEnd& end) { end.Close(); });
}

TEST_F(CoordinatorHostTest, HangsUpOnAWorkerThatSaysHelloAgain) {
  TrainDespite([](WorkerEnd& end) { end.Write(Hello()); });
}

TEST_F(CoordinatorHostTest, ARollbackIsNotReportedAsAStop) {
  host_.End({absl::UnavailableError("lost a shard"), /*rejoin=*/true});
  EXPECT_EQ(host_.Status().state(), v1::JobStatus::STATE_WAITING);
}

TEST_F(CoordinatorHostTest, AFailureIsReportedAsAStop) {
  host_.End({absl::InternalError("the task failed")});
  EXPECT_EQ(host_.Status().state(), v1::JobStatus::STATE_STOPPED);
}

TEST_F(CoordinatorHostTest, HangsUpOnAWorkerThatSaysNoHello) {
  WorkerEnd& end = Connect<WorkerEnd>();
  end.Write(Proto<v1::WorkRequest>("done {}"));
  v1::WorkResponse told;
  EXPECT_FALSE(end.Read(told)) << told.ShortDebugString();
}

TEST_F(CoordinatorHostTest, SendsOffAWorkerThatStaysAndOneThatComesLate) {
  WorkerEnd& staying = Connect<WorkerEnd>();
  staying.Write(Hello());
  v1::WorkResponse told;
  ASSERT_TRUE(staying.Read(told) && told.has_job());

  const absl::Time start = absl::Now();
  host_.SendOff({absl::CancelledError("lost a shard"), /*rejoin=*/true}, absl::Milliseconds(100));
  EXPECT_GE(absl::Now() - start, absl::Milliseconds(90));

  WorkerEnd& late = Connect<WorkerEnd>();
  late.Write(Hello());
  for (WorkerEnd* end : {&staying, &late}) {
    ASSERT_TRUE(end->Read(told));
    EXPECT_EQ(told.rejoin().reason(), "the server says: lost a shard");
  }
}

}  // namespace
}  // namespace gradsum::test
