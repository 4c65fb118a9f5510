#include "common/rpc/state_link.h"

#include <functional>
#include <utility>

#include <absl/time/clock.h>
#include <grpcpp/channel.h>

#include "common/base/status.h"
#include "common/rpc/channel.h"
#include "common/rpc/rpc_status.h"
#include "gradsum/v1/shard.grpc.pb.h"

namespace gradsum {

StateLink::StateLink(ShardContact contact)
    : contact_(std::move(contact)), channel_(MakeChannel(contact_.address, contact_.network)) {}

template <typename Method, typename Request, typename Response>
absl::Status StateLink::Call(Method method, Request& request, Response& response) const {
  request.set_incarnation(contact_.incarnation);
  grpc::ClientContext call;
  contact_.network.credentials.Sign(call);
  // Pings find a lost shard much sooner. The deadline is for a shard that is stuck.
  call.set_deadline(absl::ToChronoTime(absl::Now() + 20 * contact_.network.peer_timeout));
  const grpc::Status status =
      std::invoke(method, v1::StateService::NewStub(channel_), &call, request, &response);
  return WithContext(FromRpc(status), "the shard at ", contact_.address.ToString());
}

absl::StatusOr<v1::ChunkState> StateLink::Read(uint64_t version, int64_t chunk) const {
  v1::ReadStateRequest request;
  request.set_version(version);
  request.set_chunk(chunk);
  v1::ReadStateResponse response;
  GRADSUM_RETURN_IF_ERROR(Call(&v1::StateService::Stub::ReadState, request, response));
  return std::move(*response.mutable_state());
}

absl::Status StateLink::Write(uint64_t attempt, int64_t chunk, v1::ChunkState state) const {
  v1::WriteStateRequest request;
  request.set_attempt(attempt);
  request.set_chunk(chunk);
  *request.mutable_state() = std::move(state);
  v1::WriteStateResponse response;
  return Call(&v1::StateService::Stub::WriteState, request, response);
}

}  // namespace gradsum
