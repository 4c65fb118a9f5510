#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gradsum/v1/coordinator.pb.h"
#include "server/coordinator/commands.h"
#include "server/coordinator/kept_store.h"

namespace gradsum {

struct WorkerSeat {
  // hello -> kLoading -> loaded -> kLoaded -> (shards are ready) -> kSettingUp -> done -> kReady
  enum class State : uint8_t { kLoading, kLoaded, kSettingUp, kReady };

  // "worker 2 (node7: gpu 0, gpu 1)"
  std::string name;
  std::string host;
  int devices = 0;
  State state = State::kLoading;
  v1::Description description;
  // Known from its first assignment on.
  std::optional<KeptStore::Holdings> holdings;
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

  // In the order of their ids.
  std::vector<MemberId> ReadyWorkers() const;
  int DevicesOf(const std::vector<MemberId>& members) const;
  int HostsOf(const std::vector<MemberId>& members) const;
  bool ShardsReady() const;
};

}  // namespace gradsum
