#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "common/rpc/network.h"
#include "server/coordinator/run_state.h"

namespace gradsum {

// What a job's coordinator and first shard are started with.
struct ServerOptions {
  v1::Job job;
  std::filesystem::path out;
  bool locks_out = true;
  std::optional<std::filesystem::path> trace;
  Address listen;
  std::optional<Address> metrics_listen;
  // How long to go on answering once the job has finished.
  absl::Duration linger;
  Network network;
  CoordinatorOptions coordinator;
  // The GPU for this process's shard, as in "cuda:0". Only this process can then reach the shard.
  std::optional<std::string> shard_gpu;

  // How this process reaches a shard that has joined.
  ShardContact ContactFor(const v1::Endpoint& shard, uint64_t incarnation) const {
    return {Resolve(shard, listen.IsWildcard() ? Address{"localhost"} : listen), network,
            incarnation};
  }
};

}  // namespace gradsum
