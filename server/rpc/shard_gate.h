#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include <absl/status/statusor.h>

#include "common/base/status.h"
#include "common/rpc/credentials.h"
#include "server/shard/shard.h"

namespace gradsum {

// The only way from a call to the shard.
struct ShardGate {
  Credentials credentials;
  // Gives null until the shard is set up.
  std::function<std::shared_ptr<Shard>()> find;

  absl::StatusOr<std::shared_ptr<Shard>> Enter(const grpc::ServerContext& call) const {
    GRADSUM_RETURN_IF_ERROR(credentials.Check(call));
    if (std::shared_ptr<Shard> shard = find()) return shard;
    return absl::UnavailableError("the shard is not set up");
  }
};

// Fences off whoever belongs to another job, or to this one before it started over.
inline absl::Status CheckIncarnation(const Shard& shard, uint64_t incarnation) {
  if (incarnation == shard.incarnation()) return absl::OkStatus();
  return absl::UnavailableError("it serves another job, or this one has started over");
}

}  // namespace gradsum
