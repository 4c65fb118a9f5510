#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "common/protocol/timeline.h"
#include "common/rpc/control_stream.h"
#include "common/rpc/exchange_link.h"
#include "common/rpc/row_link.h"
#include "common/rpc/shard_link.h"
#include "worker/agent/worker_agent.h"
#include "worker/devices/staging_area.h"
#include "worker/host/device_pool.h"

namespace gradsum {

struct WorkerOptions {
  Address server;
  // How long to wait for a shard.
  absl::Duration connect_timeout = absl::Seconds(20);
  // What the worker says of itself beyond its host and devices.
  v1::WorkerHello hello;
  // False where the server is in this process, and stop signals are its to act on.
  bool leaves_on_signal = true;
  // Per device.
  int threads = 1;
  int loaders = 0;
  // In floats.
  int64_t bucket_size = 1 << 20;
  // To each shard, in each direction. 0 leaves it to ConnectionsPerShard.
  int connections = 0;
  // Reach shards on this host through shared memory.
  bool shares_memory = true;
  // Set where the server is in this process: links to its shard.
  std::function<std::unique_ptr<ShardLink>()> link_to_own_shard;
  std::function<std::unique_ptr<RowLink>()> link_to_own_rows;
};

// A worker's way into one incarnation of the job.
struct Attachment {
  std::unique_ptr<WorkStream> coordinator;
  Network network;
};

// Runs a WorkerAgent on real streams, devices and shards.
class AgentHost final : private WorkerIo {
 public:
  AgentHost(WorkerOptions options, DevicePool& pool);

  // The first device's thread calls it, before it says that its setup is done.
  void SetStaging(std::shared_ptr<StagingArea> staging);
  // For the first device too. As in ExchangeLink, but the agent hears of any error.
  v1::ExchangeResponse Exchange(v1::ExchangeRequest request,
                                absl::FunctionRef<bool()> keeps_waiting);

  // Takes part until the incarnation ends or this worker has to leave. `on_termination` hears of
  // that on another thread, even while this one is stuck on a device or a shard.
  WorkerEnding Serve(Attachment attachment,
                     const std::function<void(const WorkerEnding&)>& on_termination);
  // Waits until the devices are idle. Returns false if they can't be reattached after all.
  bool Detach();
  // Dismisses the devices and closes the links, for good.
  void Stop();

 private:
  Termination ReadOrders();
  void HandleNextEvent();
  std::shared_ptr<StagingArea> staging();

  void ToCoordinator(v1::WorkRequest request) override;
  void ToDevice(int rank, const v1::DeviceOrder& order) override { pool_.Send(rank, order); }
  void AllowExchanges(bool allowed) override;
  absl::StatusOr<std::unique_ptr<ShardClient>> Connect(const v1::Job& job,
                                                       const v1::WorkerSetup& setup) override;
  int64_t Now() override { return SteadyNanos(); }
  double EndSpan(const char* name, int64_t begin) override;

  const WorkerOptions options_;
  DevicePool& pool_;
  Attachment attachment_;
  Timeline timeline_;
  absl::Mutex mutex_;
  std::shared_ptr<StagingArea> staging_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<ExchangeLink> exchange_link_ ABSL_GUARDED_BY(mutex_);
  // What `on_termination` needs of the agent's state.
  std::atomic<bool> has_trained_ = false;
  std::atomic<bool> failed_before_commit_ = false;
  std::atomic<bool> holds_state_ = false;
  WorkerAgent agent_;
};

}  // namespace gradsum
