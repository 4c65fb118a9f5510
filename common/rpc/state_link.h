#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>

#include "common/rpc/network.h"
#include "gradsum/v1/shard.pb.h"

namespace grpc {
class Channel;
}

namespace gradsum {

// The coordinator's end of a shard's StateService. A lost shard gives kUnavailable.
class StateLink {
 public:
  explicit StateLink(ShardContact contact);

  absl::StatusOr<v1::ChunkState> Read(uint64_t version, int64_t chunk) const;
  absl::Status Write(uint64_t attempt, int64_t chunk, v1::ChunkState state) const;

 private:
  template <typename Method, typename Request, typename Response>
  absl::Status Call(Method method, Request& request, Response& response) const;

  ShardContact contact_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace gradsum
