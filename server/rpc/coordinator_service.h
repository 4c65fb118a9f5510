#pragma once

#include <functional>
#include <memory>

#include "common/base/message_stream.h"
#include "common/rpc/credentials.h"
#include "gradsum/v1/coordinator.pb.h"

namespace grpc {
class Service;
}

namespace gradsum {

struct MemberHandlers {
  std::function<absl::StatusOr<v1::IntroduceResponse>()> introduce;
  // Each is called on a thread of its own, and the member's stream ends when it returns.
  std::function<void(MessageStream<v1::WorkRequest, v1::WorkResponse>&)> worker;
  std::function<void(MessageStream<v1::ServeRequest, v1::ServeResponse>&)> shard;
};

// Serves gradsum.v1.CoordinatorService. Fills in the host of a ShardHello that has `any_host`.
std::shared_ptr<grpc::Service> MakeCoordinatorService(MemberHandlers handlers,
                                                      Credentials credentials);

}  // namespace gradsum
