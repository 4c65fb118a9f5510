#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "gradsum/v1/coordinator.pb.h"
#include "server/coordinator/commands.h"
#include "server/coordinator/kept_store.h"
#include "server/coordinator/sharing.h"

namespace gradsum {

struct WorkerSeat {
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
  std::vector<DeviceSeat> devices;
  State state = State::kLoading;
  // The part of loading that may rightly take hours is over.
  bool has_built_task = false;
  // It gets no new work, and is let go after what it has.
  bool leaving = false;
  v1::Description description;
  // Known from its first assignment on.
  std::optional<KeptStore::Holdings> holdings;
  // As in v1::Assignment.
  uint64_t last_counted = 0;
  // In async mode: an attempt that it is still busy with, even if that was dropped, and the batch
  // that it was told to prefetch.
  uint64_t unanswered = 0;
  std::optional<int64_t> next_batch;
};

struct ShardSeat {
  std::string name;
  v1::Endpoint endpoint;
  bool ready = false;
};

// Who is in the job. A shard's index is its place in `shards`.
struct Roster {
  std::map<MemberId, WorkerSeat> workers;
  std::map<MemberId, ShardSeat> shards;
  // Shards beyond those asked for. A restarted one may come before its old self is missed.
  std::map<MemberId, ShardSeat> spares;

  // Those that can take work, in an order that doesn't depend on who joined first, as far as they
  // can be told apart.
  std::vector<MemberId> ReadyWorkers() const;
  std::vector<DeviceSeat*> DevicesOf(const std::vector<MemberId>& members);
  int HostsOf(const std::vector<MemberId>& members) const;
  bool ShardsReady() const;
  std::vector<MemberId> FirstShards(int count) const;
  std::string NamesOf(const std::vector<MemberId>& members) const;
};

}  // namespace gradsum
