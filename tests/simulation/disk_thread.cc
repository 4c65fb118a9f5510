#include "tests/simulation/disk_thread.h"

#include <algorithm>
#include <cstring>

#include "common/protocol/snapshot.h"
#include "server/shard/blocking_calls.h"

namespace gradsum::simulation {
namespace {

float FinalWeight(Shard& shard, uint64_t version, int part) {
  float weight = 0;
  if (part < kDense) {
    const std::optional<Bytes> chunk =
        PullAndWait(shard, version, shard.layout().placement().LocalIndex(part),
                    v1::PullRequest::FORM_MASTER, [] { return true; });
    Require(chunk.has_value(), "the shards have the final weights");
    std::memcpy(&weight, chunk.value_or(Bytes()).data(), sizeof(float));
    return weight;
  }
  v1::ServeRowsRequest request;
  request.mutable_fetch()->set_version(version);
  request.mutable_fetch()->mutable_rows()->add_ids(part - kDense);
  std::memcpy(&weight, shard.ServeRows(request).value().rows().values().data(), sizeof(float));
  return weight;
}

}  // namespace

void DiskThread::OfferActions() {
  if (requests.empty()) return;
  if (!AwaitsMessage()) return schedule_.Offer(speed_, [this] { Work(); });
  if (!inbox.empty()) schedule_.Offer(speed_, [this] { TakeMessage(); });
}

bool DiskThread::AwaitsMessage() const {
  const IoRequest& request = requests.front();
  if (std::holds_alternative<RestoreWorkers>(request)) {
    return progress_.transfer == 0 || progress_.on_their_way == kSnapshotWindow;
  }
  return problem_.on_devices() && !progress_.replica &&
         (std::holds_alternative<WriteCheckpoint>(request) || progress_.has_asked_for_model);
}

void DiskThread::TakeMessage() {
  const v1::WorkResponse message = schedule_.Deliver(inbox, /*may_repeat=*/false);
  if (std::max(message.snapshot_part().transfer(), message.snapshot_taken().transfer()) !=
      progress_.transfer) {
    return;
  }
  if (message.has_snapshot_part()) return Receive(message.snapshot_part());
  if (message.has_snapshot_request()) {
    progress_.transfer = message.snapshot_request().transfer();
    progress_.unsent = disk_.checkpoint_replica.ToSnapshot(message.snapshot_request());
  } else if (message.snapshot_taken().cancels()) {
    Pop();
  } else {
    --progress_.on_their_way;
  }
}

void DiskThread::Receive(const v1::SnapshotPart& part) {
  v1::WorkRequest answer;
  answer.mutable_snapshot_taken()->set_transfer(part.transfer());
  if (!part.has_end()) {
    progress_.received.push_back(part);
    // It has kept the buffer of the checkpoint that it resumed from.
    if (Replica replica = disk_.checkpoint_replica; replica.Load(progress_.received)) {
      progress_.replica = replica;
    }
    server_.execute(server_.coordinator.OnDisk(answer));
    if (!progress_.replica) return;
  }
  answer.mutable_snapshot_taken()->set_cancels(true);
  server_.execute(server_.coordinator.OnDisk(answer));
  if (progress_.replica) return;

  const absl::Status status = ToStatus(part.end());
  Require(absl::IsCancelled(status) || absl::IsUnavailable(status), "a source is whole or gone");
  if (std::holds_alternative<WriteCheckpoint>(requests.front())) {
    schedule_.Note("checkpoints that lose their source");
    Pop();
    server_.execute(server_.coordinator.OnCheckpointEnded(status));
  } else if (absl::IsCancelled(status)) {
    schedule_.Note("final models that lose their source");
    progress_ = {};
  } else {
    Pop();
    server_.execute(server_.coordinator.End({absl::CancelledError("lost"), /*rejoin=*/true}));
  }
}

void DiskThread::Work() {
  const IoRequest& next = requests.front();
  if (std::holds_alternative<RestoreWorkers>(next)) {
    v1::WorkRequest message;
    *message.mutable_snapshot_part() = schedule_.Deliver(progress_.unsent, /*may_repeat=*/false);
    ++progress_.on_their_way;
    if (progress_.unsent.empty()) {
      schedule_.Note("workers restored from disk");
      Pop();
    }
    return server_.execute(server_.coordinator.OnDisk(message));
  }
  if (problem_.on_devices() && std::holds_alternative<SaveModel>(next) &&
      !std::exchange(progress_.has_asked_for_model, true)) {
    return server_.execute(server_.coordinator.RequestModel());
  }
  const int part = (problem_.on_devices() ? kDense : 0) + progress_.parts_done++;
  if (part < problem_.parts()) return MovePart(next, part);

  auto [request, done] = Pop();
  if (std::holds_alternative<RestoreShards>(request)) return schedule_.Note("resumes");
  if (const auto* write = std::get_if<WriteCheckpoint>(&request)) {
    return Write(*write, std::move(done));
  }
  if (problem_.on_devices()) {
    const Replica replica = done.replica.value_or(disk_.checkpoint_replica);
    replica.Check(problem_, problem_.last_step(), /*evaluation_due=*/false);
    std::copy_n(replica.weights.begin(), kDense, done.model.begin());
  }
  disk_.model = done.model;
  server_.execute(server_.coordinator.End({absl::OkStatus()}));
}

void DiskThread::MovePart(const IoRequest& request, int part) {
  const auto shard = [&](const v1::WorkerSetup& setup) {
    return server_.find_shard(setup.shards(part % setup.shards_size()));
  };
  if (const auto* restore = std::get_if<RestoreShards>(&request)) {
    Require(
        shard(restore->setup)->Restore(restore->version, part, disk_.checkpoint_chunks.at(part)));
  } else if (const auto* write = std::get_if<WriteCheckpoint>(&request)) {
    progress_.chunks[part] = shard(write->setup)->ReadHeld(write->version, part).value();
  } else if (const auto* save = std::get_if<SaveModel>(&request)) {
    progress_.model[part] = FinalWeight(*shard(save->setup), save->version, part);
  } else {
    std::memcpy(&progress_.model[part], disk_.checkpoint_chunks.at(part).values().data(),
                sizeof(float));
  }
}

void DiskThread::Write(const WriteCheckpoint& write, Progress done) {
  disk_.Flush();
  if (schedule_.Fault("full disks", 5)) {
    has_been_full_ = true;
    return server_.execute(
        server_.coordinator.OnCheckpointEnded(absl::InternalError("the disk is full")));
  }
  StoredCheckpoint& stored = disk_.checkpoint.emplace(
      StoredCheckpoint{.checkpoint = write.checkpoint, .untrained = write.untrained});
  if (done.replica) {
    const v1::Position& position = write.checkpoint.position();
    done.replica->Check(problem_, position.steps(), position.evaluation_due());
    Require(!disk_.IsRolledBack(*done.replica), "no state that was rolled back is saved");
    stored.untrained = {std::make_shared<const std::string>(1, done.replica->buffer)};
    disk_.checkpoint_replica = *done.replica;
  }
  // As reading a checkpoint does, it gives the hash of the stored bytes.
  disk_.checkpoint_replica.hash_of_buffer = kHashOfStartingBuffer + stored.untrained[0]->at(0);
  stored.checkpoint.mutable_model()->set_untrained_hashes(0,
                                                          disk_.checkpoint_replica.hash_of_buffer);
  disk_.checkpoint_chunks = std::move(done.chunks);
  server_.execute(server_.coordinator.OnCheckpointEnded(absl::OkStatus()));
}

std::pair<IoRequest, DiskThread::Progress> DiskThread::Pop() {
  return {schedule_.Deliver(requests, /*may_repeat=*/false), std::exchange(progress_, {})};
}

}  // namespace gradsum::simulation
