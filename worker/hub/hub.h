#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>

#include "common/step/loss_scale.h"
#include "common/step/protocol.h"
#include "common/wire/control_stream.h"
#include "worker/hub/local_replica.h"
#include "worker/hub/round.h"
#include "worker/hub/row_transfers.h"
#include "worker/hub/team.h"
#include "worker/hub/transfers.h"

namespace gradsum {

struct HubOptions {
  Address server;
  Network network;
  // How long to wait for a shard.
  absl::Duration connect_timeout = absl::Seconds(20);
  // What the worker says of itself beyond its host and devices.
  v1::WorkerHello hello;
  // False where the server is in this process, and stop signals are its to act on.
  bool leaves_on_signal = true;
  // Takes the place of the job file's folder.
  std::optional<std::filesystem::path> root;
  // Per device.
  int threads = 1;
  int loaders = 0;
  // In floats.
  int64_t bucket_size = 1 << 20;
  // Reach shards on this host through shared memory.
  bool shares_memory = true;
  // Set where the server is in this process: links to its shard.
  std::function<std::unique_ptr<ShardLink>()> link_to_own_shard;
  std::function<std::unique_ptr<RowLink>()> link_to_own_rows;
  // That shard is the only one, and is on the worker's only device.
  bool shard_on_device = false;
};

// Makes a worker's devices one member of the job: splits the coordinator's orders among them,
// joins their answers, and has their gradients pushed and their weights pulled.
class Hub {
 public:
  // `on_parting` hears on another thread that the coordinator has ended this worker's part, or is
  // gone. It does so even while the hub is stuck on a device or a shard.
  Hub(HubOptions options, std::unique_ptr<WorkStream> coordinator, Team& team,
      std::function<void(const Parting&)> on_parting);
  ~Hub();

  // Takes part until the job ends or this worker has to leave.
  Parting Run();

  // Any thread may ask these two.
  bool has_trained() const { return versions_loaded_ > 0; }
  // It ended for a reason of its own before it had seen a step commit.
  bool got_nowhere() const { return troubled_ && versions_loaded_ < 2; }

 private:
  // Passes the coordinator's orders to the inbox, up to the last.
  Parting ReadOrders();
  absl::Status Serve();
  absl::Status Obey(v1::WorkResponse order);
  absl::Status Load(v1::Job job);
  absl::Status SetUp(const v1::WorkerSetup& setup);
  std::unique_ptr<ShardLink> LinkTo(const v1::WorkerSetup& setup, const Layout& layout,
                                    int shard) const;
  absl::Status ConnectRows(const v1::WorkerSetup& setup, const Layout& layout);

  // In hub_attempts.cc. Here and below, no report means that the attempt was dropped.
  absl::Status Upload(uint64_t attempt);
  absl::Status Score(uint64_t attempt);
  absl::Status Work(const v1::Assignment& assignment);
  absl::StatusOr<std::optional<v1::Report>> Attempt(const v1::Assignment& assignment);
  // Gets a committed version ready for the devices to load. Returns false if it is gone.
  absl::StatusOr<bool> Adopt(uint64_t version);
  void PullUpdate(uint64_t attempt);
  void LoadEarly();
  static int BusyDevices(const v1::Assignment& assignment);
  static v1::PushHeader HeaderFor(const v1::Assignment& assignment);
  // `work` has every device's share.
  void Order(v1::DeviceWork work);
  void SendReport(v1::Report report);

  // What the devices say: hub_answers.cc.
  absl::StatusOr<std::optional<v1::Report>> Collect(Round& round, const v1::PushHeader& header);
  // Notes a user's mistake, which any worker would meet.
  absl::Status BlameTaskFor(absl::Status status);
  absl::Status ServeRows(FromDevice& from, const v1::PushHeader& header);
  absl::Status PassOn(FromDevice& from, Round& round, const v1::PushHeader& header);
  absl::Status PassOn(const v1::BucketReady& bucket, const v1::PushHeader& header);
  void Answer(const Round& round, const v1::DeviceOrder& answer);

  // Local mode: hub_local_steps.cc.
  absl::StatusOr<std::optional<v1::Report>> TrainLocally(const v1::Assignment& assignment,
                                                         Round::Traffic traffic);
  // Adds what it does to the buffers to `work`.
  absl::StatusOr<std::optional<v1::Report>> TakeLocalStep(uint64_t round_attempt,
                                                          v1::DeviceWork& work,
                                                          double waited_seconds);
  absl::Status PublishLocalWeights(v1::DeviceWork& work);

  // Waits for one event and deals with it, unless it is a device's answer, which is returned.
  // Orders are set aside in `orders_`. An error means that the worker must stop.
  absl::StatusOr<std::optional<FromDevice>> Pump();
  absl::StatusOr<std::vector<v1::DeviceEvent>> Ask(
      const std::function<v1::DeviceOrder(int)>& order);

  const HubOptions options_;
  const std::unique_ptr<WorkStream> coordinator_;
  Team& team_;
  std::jthread reader_;

  std::deque<v1::WorkResponse> orders_;
  // How the coordinator ended this worker's part, or that it is gone.
  std::optional<Parting> ending_;
  bool task_failed_ = false;
  std::atomic<bool> troubled_ = false;
  std::atomic<int64_t> versions_loaded_ = 0;

  v1::Job job_;
  Format wire_ = Format::kFloat32;
  const std::string lane_ = "hub";
  Timeline timeline_;
  std::string rendezvous_;
  // The one that faces the shards.
  std::shared_ptr<GroupPort> port_;
  std::unique_ptr<Transfers> transfers_;
  std::unique_ptr<RowTransfers> rows_;
  int links_connected_ = 0;
  // The versions that the devices hold (0 for a mix), that was pulled last, and whose pull ended
  // last.
  uint64_t loaded_ = 0;
  uint64_t pulling_ = 0;
  PullEnded pulled_;
  // The last pull was that of an attempt that this worker took part in.
  bool pulling_update_ = false;
  // How much of it is staged, and whether the devices are idle and may take that already.
  int64_t staged_ = 0;
  bool may_load_early_ = false;

  // For local mode. Its steps and versions are numbered together, and only the devices know them.
  std::unique_ptr<LocalReplica> local_;
  v1::Schema local_schema_;
  uint64_t local_versions_ = 0;
  LossScale loss_scale_;
};

}  // namespace gradsum
