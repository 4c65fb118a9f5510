#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "common/protocol/protocol.h"
#include "common/protocol/state_changes.h"
#include "gradsum/v1/coordinator.pb.h"
#include "server/checkpoint/checkpoint_store.h"
#include "server/coordinator/lineage.h"
#include "server/metrics/bottleneck.h"
#include "server/metrics/record.h"

namespace gradsum {

// Names one worker's or shard's stream, and is never used again. Later members have larger ones.
using MemberId = int64_t;

// What the coordinator asks of the process around it.

struct TellWorker {
  MemberId worker = 0;
  v1::WorkResponse message;
  // If there are any, they follow the pieces in `message`: untrained tensors, by their number. They
  // are cut as they are sent, so that no copy waits for each worker.
  std::vector<std::pair<int, std::shared_ptr<const std::string>>> tensors;
  // If set, it is sent in place of `message`. The coordinator keeps it for another try.
  std::shared_ptr<const v1::WorkResponse> shared;

  void ForEachMessage(absl::FunctionRef<void(const v1::WorkResponse&)> send) const {
    if (tensors.empty()) return send(shared ? *shared : message);
    v1::WorkResponse part = message;
    size_t filled = 0;
    for (const auto& [tensor, bytes] : tensors) {
      ForEachPiece(tensor, *bytes, [&](v1::StatePiece piece) {
        if (filled >= kPieceBytes) {
          send(std::exchange(part, {}));
          filled = 0;
        }
        filled += piece.data().size();
        *part.mutable_state()->add_pieces() = std::move(piece);
      });
    }
    if (part.has_state()) send(part);
  }
};

struct TellShard {
  MemberId shard = 0;
  v1::ServeResponse message;

  void ForEachMessage(absl::FunctionRef<void(const v1::ServeResponse&)> send) const {
    send(message);
  }
};

// The run folder takes part in the transfer of a snapshot as a worker would, under this name.
inline constexpr MemberId kDisk = 0;

// A transfer from or to the disk begins with its SnapshotRequest.
struct TellDisk {
  v1::WorkResponse message;
};

// A line for the user.
struct Notice {
  std::string text;
  bool warning = false;
};

// Whatever the run folder holds from after `position` is void from now on.
struct TrainingBegins {
  int64_t total_steps = 0;
  int64_t total_epochs = 0;
  v1::Position position;
  Bottleneck::Facts facts;
  v1::Description model;
  v1::Evaluation evaluation;
  Lineage lineage;
  // The latest lines of metrics.jsonl up to `position`, of which the file may lack the last.
  std::vector<std::string> records;
};

// Write the checkpoint that the job resumes from to the shards, as `version`.
struct RestoreShards {
  uint64_t version = 0;
  v1::WorkerSetup setup;
};

// Send that checkpoint as the snapshot that the disk is asked for.
struct RestoreWorkers {};

// The shards hold `version`. Write it while training goes on, then call OnCheckpointEnded. If they
// only sum, all but the tables comes as a snapshot, which is on its way.
struct WriteCheckpoint {
  uint64_t version = 0;
  v1::WorkerSetup setup;
  UntrainedBytes untrained;
  v1::Checkpoint checkpoint;
  CheckpointStore::WriteOptions options;
};

// A later step has shown that the checkpoint at `position` is sound, so only `keep` need stay.
struct PruneCheckpoints {
  v1::Position position;
  int64_t keep = 0;
};

// Write the final model, then call End. If the shards only sum, call RequestModel for a snapshot.
struct SaveModel {
  uint64_t version = 0;
  v1::WorkerSetup setup;
  UntrainedBytes untrained;
  int64_t steps = 0;
  // No checkpoint has these weights.
  bool is_only_copy = false;
  // To be made to a snapshot's untrained tensors.
  StateChanges changes;
};

// The same, from the checkpoint that the job resumes from.
struct SaveModelFromCheckpoint {};

// Reading and writing that takes long, and so is done on another thread than the coordinator's.
using IoRequest = std::variant<RestoreShards, RestoreWorkers, WriteCheckpoint, PruneCheckpoints,
                               SaveModel, SaveModelFromCheckpoint>;

// The last command is a Termination, to be passed on to every member. With `rejoin`, a new
// coordinator should take over from the last checkpoint.
using Command = std::variant<TellWorker, TellShard, TellDisk, Notice, TrainingBegins, Record,
                             IoRequest, Termination>;
using Commands = std::vector<Command>;

// Collects the commands that the handling of one event leads to.
class Outbox {
 public:
  template <typename Kind>
  Kind& Add(Kind command) {
    return std::get<Kind>(commands_.emplace_back(std::move(command)));
  }
  // The result is for the caller to fill in, before it adds anything else.
  v1::ServeResponse& ToShard(MemberId id) { return Add(TellShard{id}).message; }

  void Say(std::string text) { Add(Notice{std::move(text)}); }
  void Warn(std::string text) { Add(Notice{std::move(text), /*warning=*/true}); }
  void WarnOnce(const std::string& text) {
    if (IsNew(text)) Warn(text);
  }
  void PassOnWarnings(const std::string& prefix,
                      const google::protobuf::RepeatedPtrField<std::string>& warnings) {
    for (int i = 0; i < std::min(warnings.size(), kMaxWarnings); ++i) {
      Warn(prefix + warnings[i].substr(0, kMaxTextBytes));
    }
  }

  // True the first time for each topic.
  bool IsNew(const std::string& topic) {
    return topics_.size() < kMostTopics && topics_.insert(topic).second;
  }

  Commands Take() { return std::exchange(commands_, {}); }

 private:
  // Bounds what a member that keeps inventing texts can make the coordinator remember.
  static constexpr size_t kMostTopics = 1000;

  Commands commands_;
  std::set<std::string> topics_;
};

}  // namespace gradsum
