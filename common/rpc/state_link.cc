#include "common/rpc/state_link.h"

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

void StateLink::Prepare(grpc::ClientContext& call) const {
  contact_.network.credentials.Sign(call);
  // Pings find a lost shard much sooner. The deadline is for a shard that is stuck.
  call.set_deadline(absl::ToChronoTime(absl::Now() + 20 * contact_.network.peer_timeout));
}

absl::StatusOr<v1::ChunkState> StateLink::Read(uint64_t version, int64_t chunk) const {
  v1::ReadStateRequest request;
  request.set_incarnation(contact_.incarnation);
  request.set_version(version);
  request.set_chunk(chunk);
  grpc::ClientContext call;
  Prepare(call);
  v1::ReadStateResponse response;
  const grpc::Status status =
      v1::StateService::NewStub(channel_)->ReadState(&call, request, &response);
  GRADSUM_RETURN_IF_ERROR(
      WithContext(FromRpc(status), "the shard at ", contact_.address.ToString()));
  return std::move(*response.mutable_state());
}

absl::Status StateLink::Write(uint64_t attempt, int64_t chunk, v1::ChunkState state) const {
  v1::WriteStateRequest request;
  request.set_incarnation(contact_.incarnation);
  request.set_attempt(attempt);
  request.set_chunk(chunk);
  *request.mutable_state() = std::move(state);
  grpc::ClientContext call;
  Prepare(call);
  v1::WriteStateResponse response;
  const grpc::Status status =
      v1::StateService::NewStub(channel_)->WriteState(&call, request, &response);
  return WithContext(FromRpc(status), "the shard at ", contact_.address.ToString());
}

}  // namespace gradsum
