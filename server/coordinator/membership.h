#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>

#include "server/coordinator/load_balancer.h"
#include "server/coordinator/run_state.h"

namespace gradsum {

struct WorkerInfo {
  // hello -> kLoading -> loaded -> kLoaded -> (shards are ready) -> kSettingUp -> done -> kReady
  enum class State : uint8_t { kLoading, kLoaded, kSettingUp, kReady };

  // "worker 2 (node7: gpu 0, gpu 1)"
  std::string name;
  int number = 0;
  std::string host;
  // Its --root is not the job file's folder.
  bool has_other_root = false;
  // When it last sent or was sent anything.
  absl::Duration active_at;
  std::vector<DeviceStats> devices;
  State state = State::kLoading;
  // The part of loading that may rightly take hours is over.
  bool has_built_task = false;
  // It gets no new work, and is let go once it has finished what it has.
  bool leaving = false;
  v1::Description description;
  // Known from its first assignment on.
  std::optional<ModelStateStore::Versions> state_versions;
  // As in v1::Assignment.
  uint64_t last_counted = 0;
  // Its rank and the number of shares in its last training assignment.
  std::pair<int, int> place_in_batch;
  // If not 0, the worker gets no new work until it has answered this attempt, even a dropped one.
  uint64_t unanswered = 0;
  // Why it is to be dismissed, once it has handed over the run's state.
  absl::Status failure;

  // The rest is for an optimizer on the devices.
  bool sums_alone = false;
  // The state that it came with, if that is one of this run's.
  std::optional<v1::HeldState> offer;
  // It has the latest state, or will once it has answered the commit that it was sent.
  bool holds_state = false;
  bool owes_update = false;
  bool owes_snapshot = false;
};

struct ShardInfo {
  std::string name;
  v1::Endpoint endpoint;
  bool ready = false;
};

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
  // The longest-serving worker that takes part in steps, or 0.
  MemberId Leader() const;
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
