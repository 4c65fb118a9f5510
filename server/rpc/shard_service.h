#pragma once

#include <functional>
#include <memory>

namespace grpc {
class Service;
}

namespace gradsum {

class Shard;

// Serves gradsum.v1.ShardService. `shard` gives null until the shard is set up.
std::shared_ptr<grpc::Service> MakeShardService(std::function<std::shared_ptr<Shard>()> shard);

}  // namespace gradsum
