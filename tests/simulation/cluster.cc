#include "tests/simulation/cluster.h"

#include <algorithm>

#include "server/consistency/choose_policy.h"

namespace gradsum::simulation {

Cluster::Cluster(const Problem& problem, Schedule& schedule, Disk& disk)
    : problem_(problem),
      schedule_(schedule),
      disk_(disk),
      options_{.shards = 1 + schedule.Below(4),
               .min_workers = 1 + schedule.Below(3),
               .max_chunk_size = 1,
               .incarnation = ++disk.incarnations,
               .restarted = !disk.log.empty(),
               .lineage = disk.lineage,
               .logged_steps = disk.logged_steps(),
               .wall_clock = absl::UnixEpoch},
      coordinator_(problem.job, options_, ChooseConsistencyPolicy(problem.job), disk.checkpoint) {
  for (int port = 0; port < options_.shards; ++port) {
    ShardSide& side = shards_[++last_member_] = {.speed = schedule_.AnySpeed()};
    v1::ShardHello& hello = *side.outbox.emplace_back().mutable_hello();
    hello.set_protocol(kProtocolVersion);
    hello.mutable_endpoint()->set_port(port);
  }
}

void Cluster::AddWorker(std::unique_ptr<Worker> worker) {
  const bool is_reattached = worker != nullptr;
  if (!worker) worker = std::make_unique<Worker>(problem_, schedule_);
  worker->Join([this](const v1::Endpoint& endpoint) { return ShardAt(endpoint); });
  workers_[++last_member_] = {std::move(worker), schedule_.AnySpeed(), is_reattached};
}

std::shared_ptr<Shard> Cluster::ShardAt(const v1::Endpoint& endpoint) const {
  return shards_.at(endpoint.port() + 1).shard;
}

Workers Cluster::Run(Workers survivors) {
  for (std::unique_ptr<Worker>& worker : survivors) {
    if (problem_.on_devices() && schedule_.Below(4) == 0) {
      away_.push_back(std::move(worker));
      continue;
    }
    auditor_.OnSurvivor(last_member_ + 1, *worker);
    AddWorker(std::move(worker));
  }
  while (std::ssize(workers_) < options_.min_workers) AddWorker();
  for (int actions = 0; !ended_; ++actions) {
    Require(actions < 100'000, "the job doesn't go round in circles");
    OfferActions();
    if (!schedule_.Act()) {
      Wait();
      continue;
    }
    idle_ticks_ = 0;
    if (!ended_ && problem_.on_devices()) BringBack();
    if (!ended_) InjectFault();
  }
  disk_.Flush();
  if (has_failed_) return {};
  for (auto& [id, side] : workers_) {
    const bool lives =
        problem_.on_devices() ? !side.worker->dead && !side.is_finishing : !side.lost;
    if (lives && side.worker->Detach()) away_.push_back(std::move(side.worker));
  }
  return std::move(away_);
}

// Nothing can happen, which is right only if the job lacks workers, or hopes for a newer state.
void Cluster::Wait() {
  if (problem_.on_devices() && !begun_ && ++idle_ticks_ <= 2) return Tick();
  const auto alive = std::ranges::count_if(workers_, [](const auto& w) { return !w.second.lost; });
  Require(alive < (begun_ ? 1 : options_.min_workers), "the job moves on whenever it can");
  schedule_.Note("waits for a worker");
  AddWorker();
}

void Cluster::Tick() {
  now_ += absl::Seconds(10);
  Execute(coordinator_.OnTick(now_));
}

// A worker that was taken for dead notices that, and dials again sooner or later.
void Cluster::BringBack() {
  const auto woken = std::ranges::find_if(
      workers_, [](const auto& w) { return !w.second.connected && !w.second.worker->dead; });
  if (woken != workers_.end() && schedule_.Below(30) == 0) {
    std::unique_ptr<Worker>& worker = woken->second.worker;
    if (worker->Detach()) away_.push_back(std::move(worker));
    workers_.erase(woken);
  }
  if (away_.empty() || schedule_.Below(200) != 0) return;
  AddWorker(std::move(away_.back()));
  away_.pop_back();
}

bool Cluster::InjectWorkerFault() {
  if (workers_.empty()) return false;
  auto& [id, victim] = *std::next(workers_.begin(), schedule_.Below(workers_.size()));
  if (victim.lost) return false;
  if (schedule_.Fault("worker crashes", 100)) {
    victim.lost = victim.worker->dead = true;
    victim.worker->outbox.resize(schedule_.Below(victim.worker->outbox.size() + 1));
  } else if (schedule_.Fault("frozen workers that wake", 100)) {
    victim.lost = true;
    victim.worker->outbox.clear();
    victim.speed = 64;
  } else if (schedule_.Fault("leaving workers", 200)) {
    victim.worker->outbox.emplace_back().mutable_leave();
    return true;
  }
  if (victim.lost) auditor_.OnWorkerLost(id);
  return victim.lost;
}

void Cluster::InjectFault() {
  // Such a job takes more actions, and its faults should not all come before the first step.
  if (problem_.on_devices() && schedule_.Below(disk_.log.empty() ? 8 : 2) != 0) return;
  if (schedule_.Fault("joins", 100)) return AddWorker();
  if (InjectWorkerFault()) return;
  const int rare = problem_.on_devices() ? 200 : 1000;
  if (schedule_.Fault("server crashes", rare)) {
    if (problem_.on_devices()) disk_.LoseRecords(schedule_);
    ended_ = true;
  } else if (schedule_.Fault("stop signals", 1000)) {
    auditor_.OnStopSignal();
    Execute(coordinator_.StopEarly({absl::CancelledError("stopped"), /*rejoin=*/true}));
  } else if (const auto& [id, side] = *shards_.rbegin();
             side.shard && schedule_.Fault("shard crashes", rare)) {
    auditor_.OnShardLost();
    Execute(coordinator_.OnDisconnect(id));
    Require(ended_ || saving_, "a lost shard ends the incarnation");
    ended_ = true;
  } else if (schedule_.Below(100) == 0 && !auditor_.awaits_heir()) {
    Tick();
  }
}

void Cluster::OfferActions() {
  for (auto& entry : workers_) {
    WorkerSide& side = entry.second;
    side.worker->OfferActions();
    if (!side.connected || (side.worker->outbox.empty() && !side.lost)) continue;
    schedule_.Offer(side.speed, [this, &entry] {
      auto& [id, side] = entry;
      std::deque<v1::WorkRequest>& stream = side.worker->outbox;
      if (stream.empty() || (side.lost && !side.worker->dead)) {
        side.connected = false;
        return Execute(coordinator_.OnDisconnect(id));
      }
      const bool may_repeat = stream.front().has_report() || stream.front().has_redo();
      const v1::WorkRequest message = schedule_.Deliver(stream, may_repeat);
      auditor_.OnHeard(id, *side.worker, message);
      Execute(coordinator_.OnWorker(id, message));
    });
  }
  for (auto& entry : shards_) {
    ShardSide& side = entry.second;
    if (!side.inbox.empty()) {
      schedule_.Offer(side.speed, [this, &side] {
        const v1::ServeResponse& next = side.inbox.front();
        Obey(side,
             schedule_.Deliver(side.inbox, next.has_clip() || next.has_apply() || next.has_drop()));
      });
    }
    if (side.outbox.empty()) continue;
    schedule_.Offer(16, [this, &entry] {
      auto& [id, side] = entry;
      Execute(coordinator_.OnShard(id, schedule_.Deliver(side.outbox, /*may_repeat=*/true)));
    });
  }
  disk_thread_.OfferActions();
}

void Cluster::Obey(ShardSide& side, const v1::ServeResponse& order) {
  if (order.has_setup()) {
    side.shard = Shard::Create(order.setup(), [&side](const v1::ServeRequest& report) {
                   side.outbox.push_back(report);
                 }).value();
    side.outbox.emplace_back().mutable_done();
  } else if (side.shard) {
    side.shard->Obey(order);
  }
}

void Cluster::Tell(const TellWorker& tell) {
  WorkerSide& side = workers_.at(tell.worker);
  const v1::WorkResponse& message = tell.message;
  auditor_.OnTold(tell.worker, *side.worker, message);
  if (message.has_stop() && !auditor_.HasFailed(tell.worker)) Require(ToStatus(message.stop()));
  if (message.has_rejoin()) {
    Require(message.rejoin().reload(), "no worker has a fault of its own");
    schedule_.Note("reloaded workers");
  }
  if (message.has_stop() || message.has_rejoin()) side.lost = side.worker->dead = true;
  if (message.has_job() && side.is_reattached) schedule_.Note("reattached workers");
  side.is_finishing |= message.has_finishing();
  tell.ForEachMessage([&](const auto& one) { side.worker->inbox.push_back(one); });
}

void Cluster::Execute(Commands commands) {
  for (Command& command : commands) {
    if (const auto* to_worker = std::get_if<TellWorker>(&command)) {
      Tell(*to_worker);
    } else if (auto* to_shard = std::get_if<TellShard>(&command)) {
      shards_.at(to_shard->shard).inbox.push_back(std::move(to_shard->message));
    } else if (auto* to_disk = std::get_if<TellDisk>(&command)) {
      disk_thread_.inbox.push_back(std::move(to_disk->message));
    } else if (const auto* begins = std::get_if<TrainingBegins>(&command)) {
      begun_ = true;
      if (!begins->position.owed_batches().empty()) schedule_.Note("resumes that owe batches");
      auditor_.OnBegins(*begins);
      disk_.RewindTo(*begins, options_.incarnation, schedule_);
    } else if (auto* record = std::get_if<Record>(&command)) {
      disk_.log.push_back(std::move(*record));
    } else if (auto* pending = std::get_if<IoRequest>(&command)) {
      // This disk holds only the latest checkpoint.
      if (std::holds_alternative<PruneCheckpoints>(*pending)) continue;
      saving_ = std::holds_alternative<SaveModel>(*pending) ||
                std::holds_alternative<SaveModelFromCheckpoint>(*pending);
      if (saving_) auditor_.OnFinalSave();
      disk_thread_.requests.push_back(std::move(*pending));
    } else if (const auto* termination = std::get_if<Termination>(&command)) {
      auditor_.OnTermination(*termination, disk_thread_.has_been_full());
      has_failed_ = !termination->rejoin && !termination->status.ok();
      ended_ = true;
    }
  }
}

}  // namespace gradsum::simulation
