#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>

#include "server/coordinator/members.h"
#include "server/coordinator/run_state.h"

namespace gradsum {

// Knows who is in the job: lets workers and shards in, sets them up, and lets them go.
class Membership {
 public:
  // `shard_setup` has the fields that the consistency policy decides.
  Membership(RunState& run, v1::ShardSetup shard_setup,
             std::function<void(MemberId)> on_worker_removed)
      : run_(run),
        shard_setup_(std::move(shard_setup)),
        on_worker_removed_(std::move(on_worker_removed)) {}

  void AddWorker(MemberId id, const v1::WorkerHello& hello);
  void AddShard(MemberId id, const v1::ShardHello& hello);
  // Sets up the shards once the model is known and all have come, and then each loaded worker.
  void SetUp();

  // Dismisses the worker, or stops the job if any other worker would fail too.
  void OnFailure(MemberId worker, const absl::Status& status);
  void Dismiss(MemberId worker, const absl::Status& reason);
  void RemoveWorker(MemberId id);
  // For a shard that holds no weights, since the job can't go on without one that does.
  void RemoveShard(MemberId id);
  void NoteLeaving(MemberId worker) { workers.at(worker).leaving = anyone_leaving_ = true; }
  void ReleaseLeavingWorkers(absl::FunctionRef<bool(MemberId)> is_busy);

  // The result is for the caller to fill in.
  v1::WorkResponse& ToWorker(MemberId id);

  // The workers that can take work, in an order that doesn't depend on who joined first.
  std::vector<MemberId> ReadyWorkers() const;
  std::vector<DeviceStats*> DevicesOf(const std::vector<MemberId>& members);
  bool HoldsWeights(MemberId shard) const { return shards_set_up_ && shards.contains(shard); }
  bool ShardsReady() const;
  // A tiny model leaves the last shards out.
  std::vector<MemberId> ShardsInUse() const;
  v1::WorkerSetup WorkerSetup() const;
  // Whether any worker has trained in this run before.
  bool restarted() const { return restarted_; }

  std::string NamesOf(const std::vector<MemberId>& members) const;
  std::string WhoIsMissing() const;
  void SayWhoIsMissing();

  std::map<MemberId, WorkerInfo> workers;
  // A shard's index is its place here.
  std::map<MemberId, ShardInfo> shards;
  // Shards beyond those asked for. A restarted one may come before its old self is missed.
  std::map<MemberId, ShardInfo> spares;

 private:
  void PromoteSpares();
  void SetUpShards();

  RunState& run_;
  const v1::ShardSetup shard_setup_;
  const std::function<void(MemberId)> on_worker_removed_;
  int workers_seen_ = 0;
  bool restarted_ = run_.options.restarted;
  bool shards_set_up_ = false;
  bool anyone_leaving_ = false;
  int64_t host_blamed_at_ = -1;
};

}  // namespace gradsum
