#pragma once

#include <memory>

#include "server/rpc/shard_gate.h"

namespace grpc {
class Service;
}

namespace gradsum {

// Serves gradsum.v1.ShardService.
std::shared_ptr<grpc::Service> MakeShardService(ShardGate gate);

// Serves gradsum.v1.StateService.
std::shared_ptr<grpc::Service> MakeStateService(ShardGate gate);

}  // namespace gradsum
