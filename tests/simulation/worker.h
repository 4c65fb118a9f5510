#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "tests/simulation/device.h"
#include "tests/simulation/links.h"
#include "worker/agent/worker_agent.h"

namespace gradsum::simulation {

// Hosts the real WorkerAgent, with simulated devices and links.
class Worker final : private WorkerIo {
 public:
  using FindShard = std::function<std::shared_ptr<Shard>(const v1::Endpoint&)>;

  Worker(const Problem& problem, Schedule& schedule);

  void Join(FindShard find_shard);
  void OfferActions();
  // Ends its part in an incarnation, and lets its devices finish. Returns whether it can join
  // again.
  bool Detach();
  const std::deque<Device>& devices() const { return devices_; }

  std::deque<v1::WorkResponse> inbox;
  std::deque<v1::WorkRequest> outbox;
  // A dead one does nothing more, though what it has sent may still arrive.
  bool dead = false;

 private:
  void ToCoordinator(v1::WorkRequest request) override { outbox.push_back(std::move(request)); }
  void ToDevice(int rank, const v1::DeviceOrder& order) override;
  absl::StatusOr<std::unique_ptr<ShardClient>> Connect(const v1::Job& job,
                                                       const v1::WorkerSetup& setup) override;
  void AllowExchanges(bool /*allowed*/) override {}
  int64_t Now() override { return 0; }
  double EndSpan(const char* /*name*/, int64_t /*begin*/) override { return 0; }

  void CheckRound(const v1::Assignment& assignment) const;
  Weights SumOfDevices() const;

  const Problem& problem_;
  Schedule& schedule_;
  FindShard find_shard_;
  const int speed_ = schedule_.AnySpeed();
  // What the devices load.
  Weights staged_ = {};
  std::deque<Device> devices_;
  std::deque<AgentEvent> events_;
  // The agent owns them. Null while it has none.
  Links* links_ = nullptr;
  std::unique_ptr<WorkerAgent> agent_;
};

}  // namespace gradsum::simulation
