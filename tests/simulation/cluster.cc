#include "tests/simulation/cluster.h"

#include <algorithm>
#include <cstring>

#include "server/consistency/choose_policy.h"
#include "server/shard/blocking_calls.h"

namespace gradsum::simulation {

Cluster::Cluster(const Problem& problem, Schedule& schedule, Disk& disk)
    : problem_(problem),
      schedule_(schedule),
      disk_(disk),
      options_{.shards = 1 + schedule.Below(4),
               .min_workers = 1 + schedule.Below(3),
               .max_chunk_size = 1,
               .restarted = !disk.log.empty()},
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
  for (std::unique_ptr<Worker>& worker : survivors) AddWorker(std::move(worker));
  while (std::ssize(workers_) < options_.min_workers) AddWorker();
  for (int actions = 0; !ended_; ++actions) {
    Require(actions < 100'000, "the job doesn't go round in circles");
    OfferActions();
    if (schedule_.Act()) {
      InjectFault();
      continue;
    }
    const auto alive =
        std::ranges::count_if(workers_, [](const auto& w) { return !w.second.lost; });
    Require(alive < (begun_ ? 1 : options_.min_workers), "the job moves on whenever it can");
    schedule_.Note("waits for a worker");
    AddWorker();
  }
  survivors.clear();
  for (auto& [id, side] : workers_) {
    if (!side.lost && side.worker->Detach()) survivors.push_back(std::move(side.worker));
  }
  return survivors;
}

void Cluster::InjectFault() {
  if (ended_) return;
  WorkerSide& victim = std::next(workers_.begin(), schedule_.Below(workers_.size()))->second;
  if (schedule_.Fault("joins", 100)) {
    AddWorker();
  } else if (!victim.lost && schedule_.Fault("worker crashes", 100)) {
    victim.lost = victim.worker->dead = true;
    victim.worker->outbox.resize(schedule_.Below(victim.worker->outbox.size() + 1));
  } else if (!victim.lost && schedule_.Fault("frozen workers that wake", 100)) {
    victim.lost = true;
    victim.worker->outbox.clear();
    victim.speed = 64;
  } else if (!victim.lost && schedule_.Fault("leaving workers", 200)) {
    victim.worker->outbox.emplace_back().mutable_leave();
  } else if (schedule_.Fault("server crashes", 1000)) {
    ended_ = true;
  } else if (schedule_.Fault("stop signals", 1000)) {
    Execute(coordinator_.StopEarly({absl::CancelledError("stopped"), /*rejoin=*/true}));
  } else if (const auto& [id, side] = *shards_.rbegin();
             side.shard && schedule_.Fault("shard crashes", 1000)) {
    Execute(coordinator_.OnDisconnect(id));
    Require(ended_ || saving_, "a lost shard ends the incarnation");
    ended_ = true;
  } else if (schedule_.Below(100) == 0) {
    now_ += absl::Seconds(10);
    Execute(coordinator_.OnTick(now_));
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
      Execute(coordinator_.OnWorker(id, schedule_.Deliver(stream, may_repeat)));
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
  if (!io_requests_.empty()) schedule_.Offer(io_speed_, [this] { DoSomeIo(); });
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

void Cluster::Execute(Commands commands) {
  for (Command& command : commands) {
    if (auto* to_worker = std::get_if<TellWorker>(&command)) {
      WorkerSide& side = workers_.at(to_worker->worker);
      if (to_worker->message.has_stop()) {
        Require(ToStatus(to_worker->message.stop()));
        side.lost = side.worker->dead = true;
      }
      if (to_worker->message.has_rejoin()) {
        Require(to_worker->message.rejoin().reload(), "no worker has a fault of its own");
        schedule_.Note("reloaded workers");
        side.lost = side.worker->dead = true;
      }
      if (to_worker->message.has_job() && side.is_reattached) schedule_.Note("reattached workers");
      to_worker->ForEachMessage([&](const auto& one) { side.worker->inbox.push_back(one); });
    } else if (auto* to_shard = std::get_if<TellShard>(&command)) {
      shards_.at(to_shard->shard).inbox.push_back(std::move(to_shard->message));
    } else if (const auto* begins = std::get_if<TrainingBegins>(&command)) {
      const v1::Position& at = begins->position;
      begun_ = true;
      if (!at.owed_batches().empty()) schedule_.Note("resumes that owe batches");
      std::erase_if(disk_.log, [&](const Record& r) {
        return r.step > at.steps() || (r.step == at.steps() && r.evaluation && at.evaluation_due());
      });
    } else if (auto* record = std::get_if<Record>(&command)) {
      disk_.log.push_back(std::move(*record));
    } else if (auto* pending = std::get_if<IoRequest>(&command)) {
      // This disk holds only the latest checkpoint.
      if (std::holds_alternative<PruneCheckpoints>(*pending)) continue;
      saving_ = !std::holds_alternative<RestoreShards>(*pending) &&
                !std::holds_alternative<WriteCheckpoint>(*pending);
      io_requests_.push_back(std::move(*pending));
    } else if (const auto* termination = std::get_if<Termination>(&command)) {
      if (!termination->rejoin) Require(termination->status);
      ended_ = true;
    }
  }
}

void Cluster::Save(Shard& shard, uint64_t version, int part) {
  if (part < kDense) {
    const std::optional<Bytes> chunk =
        PullAndWait(shard, version, shard.layout().placement().LocalIndex(part),
                    v1::PullRequest::FORM_MASTER, [] { return true; });
    Require(chunk.has_value(), "the shards have the final weights");
    std::memcpy(&saved_[part], chunk.value_or(Bytes()).data(), sizeof(float));
    return;
  }
  v1::ServeRowsRequest request;
  request.mutable_fetch()->set_version(version);
  request.mutable_fetch()->mutable_rows()->add_ids(part - kDense);
  std::memcpy(&saved_[part], shard.ServeRows(request).value().rows().values().data(),
              sizeof(float));
}

void Cluster::FinishSaving() {
  if (next_chunk_ != 0) return;
  disk_.model = saved_;
  Execute(coordinator_.End({absl::OkStatus()}));
}

// One chunk, so that training goes on in between.
void Cluster::DoSomeIo() {
  const IoRequest pending = io_requests_.front();
  const int chunk = next_chunk_;
  next_chunk_ = (next_chunk_ + 1) % problem_.parts();
  if (next_chunk_ == 0) io_requests_.pop_front();
  if (std::holds_alternative<SaveModelFromCheckpoint>(pending)) {
    std::memcpy(&saved_[chunk], disk_.checkpoint_chunks.at(chunk).values().data(), sizeof(float));
    return FinishSaving();
  }
  const auto [version, setup] = std::visit(
      [](const auto& any) -> std::pair<uint64_t, const v1::WorkerSetup*> {
        if constexpr (requires { any.setup; }) return {any.version, &any.setup};
        throw std::logic_error("this request needs no shard");
      },
      pending);
  Shard& shard = *ShardAt(setup->shards(chunk % setup->shards_size()));

  if (std::holds_alternative<RestoreShards>(pending)) {
    if (chunk == 0) schedule_.Note("resumes");
    return Require(shard.Restore(version, chunk, disk_.checkpoint_chunks.at(chunk)));
  }
  if (std::holds_alternative<SaveModel>(pending)) {
    Save(shard, version, chunk);
    return FinishSaving();
  }
  chunks_read_.resize(problem_.parts());
  chunks_read_[chunk] = shard.ReadHeld(version, chunk).value();
  if (next_chunk_ != 0) return;
  if (schedule_.Fault("full disks", 5)) {
    return Execute(coordinator_.OnCheckpointEnded(absl::InternalError("the disk is full")));
  }
  const auto& write = std::get<WriteCheckpoint>(pending);
  StoredCheckpoint& stored = disk_.checkpoint.emplace(
      StoredCheckpoint{.checkpoint = write.checkpoint, .untrained = write.untrained});
  // As reading a checkpoint does, it gives the hash of the stored bytes.
  stored.checkpoint.mutable_model()->set_untrained_hashes(
      0, kHashOfStartingBuffer + write.untrained[0]->at(0));
  disk_.checkpoint_chunks = chunks_read_;
  Execute(coordinator_.OnCheckpointEnded(absl::OkStatus()));
}

}  // namespace gradsum::simulation
