#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "worker/agent/attempt_runner.h"

namespace gradsum {

// Each may hold up the other workers for as long as the peer timeout.
inline constexpr int kMostFailedStarts = 8;

// How a worker's part in an incarnation has ended.
struct WorkerEnding {
  Termination termination;
  bool has_trained = false;
  // It ended for a reason of its own, before it had seen a step commit.
  bool failed_before_commit = false;
  // The devices can take part in another incarnation as they are, once they are idle.
  bool can_reattach = false;
  // They hold the run's state, of which there may be no other copy.
  bool holds_state = false;
};

// The worker's side of the protocol: it makes a worker's devices one member of the job. Events go
// in and calls of WorkerIo come out: it has no socket, clock, thread or tensor. Not thread-safe.
class WorkerAgent {
 public:
  // The first messages to the coordinator and to the devices, without what the job decides.
  struct Options {
    v1::WorkerHello hello;
    v1::DeviceLoad load;
    v1::DeviceSetup setup;
  };

  WorkerAgent(Options options, WorkerIo& io) : options_(std::move(options)), io_(io) {}

  // Joins an incarnation. Call it again only after an ending with `can_reattach`.
  void Join();
  // If a call of WorkerIo throws, the caller must follow up with a DeviceFault.
  void Handle(AgentEvent event);

  // Set once the coordinator has ended this worker's part, or is gone.
  std::optional<WorkerEnding> ending() const;
  bool has_trained() const { return has_trained_; }
  bool failed_before_commit() const { return has_failed_ && !has_seen_commit_; }
  bool devices_are_busy() const {
    return holder_.devices_are_busy() || (runner_ && runner_->devices_are_busy());
  }
  bool holds_state() const { return reusable_ && holder_.held(); }
  // Closes the links to the shards.
  void Disconnect() { runner_.reset(); }

 private:
  // kWaiting is for the coordinator, kLoading and kSettingUp for the devices, and kConnecting for
  // the shards.
  enum class Stage : uint8_t { kWaiting, kLoading, kSettingUp, kConnecting, kReady, kStopped };

  absl::Status OnDevice(int rank, v1::DeviceEvent event);
  absl::Status OnShards(const ShardEvent& event);
  absl::Status Advance();
  void Load(v1::Job job);
  absl::Status FinishLoading();
  absl::Status SetUp(v1::WorkerSetup setup);
  absl::Status Connect();
  void NoteStateChange(const v1::WorkResponse& order);
  // Stops taking orders. Tells the coordinator why, if `report` is set.
  void Stop(v1::WorkRequest report);
  void StopWithFault(const absl::Status& status);
  // Even after Stop, devices that are still of use must be brought to rest.
  bool tends_devices() const { return stage_ != Stage::kStopped || reusable_ || hands_over_; }
  int devices() const { return options_.hello.devices_size(); }

  const Options options_;
  WorkerIo& io_;

  // What the devices hold, which outlasts an incarnation.
  v1::Job job_;
  v1::Description description_;
  std::string rendezvous_;
  std::optional<v1::Partition> partition_;
  // False once the devices are in a state that another incarnation couldn't correct.
  bool reusable_ = true;
  StateHolder holder_{io_, devices(), description_};
  // How many incarnations in a row it has failed in before a commit.
  int failed_starts_ = 0;
  bool has_trained_ = options_.hello.rejoining();

  // One incarnation.
  Stage stage_ = Stage::kWaiting;
  std::deque<v1::WorkResponse> orders_;
  std::vector<v1::DeviceEvent> answers_;
  int answers_awaited_ = 0;
  int devices_building_ = 0;
  v1::WorkerSetup setup_;
  std::optional<AttemptRunner> runner_;
  bool has_failed_ = false;
  // The task has failed, but the coordinator may yet ask for the state from before.
  bool hands_over_ = false;
  bool has_seen_commit_ = false;
  std::optional<Termination> termination_;
};

}  // namespace gradsum
