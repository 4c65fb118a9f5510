#pragma once

#include <functional>
#include <memory>

#include <absl/status/statusor.h>

#include "common/base/status.h"
#include "common/rpc/credentials.h"
#include "server/shard/shard.h"

namespace grpc {
class Service;
}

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

// Serves gradsum.v1.ShardService.
std::shared_ptr<grpc::Service> MakeShardService(ShardGate gate);

// Serves gradsum.v1.StateService.
std::shared_ptr<grpc::Service> MakeStateService(ShardGate gate);

}  // namespace gradsum
