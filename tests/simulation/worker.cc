#include "tests/simulation/worker.h"

#include <utility>

#include "common/protocol/shares.h"

namespace gradsum::simulation {

Worker::Worker(const Problem& problem, Schedule& schedule)
    : problem_(problem), schedule_(schedule) {
  WorkerAgent::Options options;
  for (int rank = 0, count = 1 + schedule.Below(3); rank < count; ++rank) {
    options.hello.add_devices("cpu");
    devices_.emplace_back(problem, schedule, staged_, [this, rank](v1::DeviceEvent event) {
      events_.emplace_back(FromDevice{rank, std::move(event)});
    });
  }
  options.hello.set_sums_alone(devices_.size() == 1);
  WorkerIo& io = *this;
  agent_ = std::make_unique<WorkerAgent>(std::move(options), io);
}

void Worker::Join(FindShard find_shard) {
  find_shard_ = std::move(find_shard);
  outbox.clear();
  agent_->Join();
}

void Worker::OfferActions() {
  if (links_ != nullptr) links_->OfferActions(dead);
  if (dead) return;
  for (Device& device : devices_) device.OfferActions();
  if (!events_.empty()) {
    schedule_.Offer(speed_, [this] { agent_->Handle(schedule_.Deliver(events_, false)); });
  }
  if (inbox.empty()) return;
  schedule_.Offer(speed_, [this] {
    v1::WorkResponse order = schedule_.Deliver(inbox, /*may_repeat=*/false);
    CheckRound(order.assignment());
    agent_->Handle(std::move(order));
  });
}

bool Worker::Detach() {
  inbox.clear();
  agent_->Handle(Termination{absl::UnavailableError("it starts over"), /*rejoin=*/true});
  const auto can_reattach = [&] { return agent_->ending().value_or(WorkerEnding()).can_reattach; };
  while (can_reattach() && agent_->devices_are_busy()) {
    OfferActions();
    Require(schedule_.Act(), "the devices of a worker that detaches come to rest");
  }
  links_ = nullptr;
  agent_->Disconnect();
  return can_reattach();
}

void Worker::ToDevice(int rank, const v1::DeviceOrder& order) {
  devices_[rank].orders.push_back(order);
}

absl::StatusOr<std::unique_ptr<ShardClient>> Worker::Connect(const v1::Job& /*job*/,
                                                             const v1::WorkerSetup& setup) {
  const Links::Staging staging = {[this] { return SumOfDevices(); }, &staged_};
  std::vector<std::shared_ptr<Shard>> shards;
  for (const v1::Endpoint& endpoint : setup.shards()) shards.push_back(find_shard_(endpoint));
  auto links =
      std::make_unique<Links>(setup.partition(), shards, schedule_, staging,
                              [this](auto event) { events_.emplace_back(std::move(event)); });
  links_ = links.get();
  return links;
}

void Worker::CheckRound(const v1::Assignment& assignment) const {
  int64_t own = 0;
  int64_t all = 0;
  for (int64_t batch = assignment.step(); const v1::LocalStep& step : assignment.local_steps()) {
    int64_t samples = 0;
    for (const v1::DeviceShare& device : step.devices()) samples += SizeOf(device.range());
    Require(samples != 1, "no worker's BatchNorm is left with one sample");
    own += samples;
    all += problem_.End(batch) - problem_.Begin(batch);
    ++batch;
  }
  Require(
      all == 0 || assignment.part_of_round() == static_cast<double>(own) / static_cast<double>(all),
      "a worker's change is weighted by its samples");
}

Weights Worker::SumOfDevices() const {
  Weights sum = {};
  for (const Device& device : devices_) {
    for (int i = 0; i < kDense; ++i) sum[i] += device.outgoing[i];
  }
  return sum;
}

}  // namespace gradsum::simulation
