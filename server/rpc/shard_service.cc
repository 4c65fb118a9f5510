#include "server/rpc/shard_service.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include "common/base/status.h"
#include "common/rpc/frame.h"
#include "common/rpc/row_link.h"
#include "common/rpc/rpc_status.h"
#include "common/rpc/shared_shard_link.h"
#include "gradsum/v1/shard.grpc.pb.h"
#include "server/rpc/fetch_turns.h"
#include "server/rpc/shared_service.h"
#include "server/shard/blocking_calls.h"

namespace gradsum {
namespace {

using PushStream = grpc::ServerReaderWriter<v1::PushResponse, grpc::ByteBuffer>;
using PullStream = grpc::ServerReaderWriter<grpc::ByteBuffer, v1::PullRequest>;
using RowStream = grpc::ServerReaderWriter<v1::ServeRowsResponse, v1::ServeRowsRequest>;

// Fences off whoever belongs to another job, or to this one before it started over.
absl::Status CheckIncarnation(const Shard& shard, uint64_t incarnation) {
  if (incarnation == shard.incarnation()) return absl::OkStatus();
  return absl::UnavailableError("it serves another job, or this one has started over");
}

absl::Status ServePushes(const std::shared_ptr<Shard>& shard, const grpc::ServerContext& /*call*/,
                         PushStream& stream) {
  // Values are copied once on receipt, to here. The copy aligns them, and stays cached for the sum.
  std::vector<std::byte> scratch;
  v1::PushHeader header;
  v1::PushResponse response;
  for (grpc::ByteBuffer frame; stream.Read(&frame); frame.Clear()) {
    FrameReader reader(frame);
    GRADSUM_RETURN_IF_ERROR(reader.ReadHeader(header));
    GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard, header.incarnation()));
    GRADSUM_ASSIGN_OR_RETURN(const size_t bytes, shard->PushedBytes(header));
    scratch.resize(std::max(scratch.size(), bytes));
    const MutableBytes values(scratch.data(), bytes);
    GRADSUM_RETURN_IF_ERROR(reader.ReadValues(values));
    response.set_taken(response.taken() + 1);
    if (header.acknowledge() && !stream.Write(response)) break;
    GRADSUM_RETURN_IF_ERROR(PushAndWait(*shard, header, values));
  }
  return absl::OkStatus();
}

absl::Status ServePulls(const std::shared_ptr<Shard>& shard, const grpc::ServerContext& call,
                        PullStream& stream) {
  const auto cancelled = [&] { return call.IsCancelled(); };
  const Layout& layout = shard->layout();
  for (v1::PullRequest request; stream.Read(&request);) {
    GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard, request.incarnation()));
    const int64_t chunks = layout.ChunksOn(shard->index());
    if (chunks == 0) return absl::OutOfRangeError("this shard has no chunk");
    v1::PullHeader header;
    header.set_version(request.version());
    for (int64_t i = 0; i < chunks && !header.superseded(); ++i) {
      const std::optional<Bytes> values =
          PullAndWait(*shard, request.version(), i, request.form(), cancelled);
      header.set_chunk(layout.placement().PartAt(shard->index(), i));
      header.set_superseded(!values);
      if (!stream.Write(MakeFrame(header, values.value_or(Bytes()), shard))) {
        return absl::OkStatus();
      }
    }
  }
  return absl::OkStatus();
}

absl::Status ServeMapMemory(
    const std::shared_ptr<Shard>& shard, const grpc::ServerContext& call,
    grpc::ServerReaderWriter<v1::MapMemoryResponse, v1::MapMemoryRequest>& stream) {
  v1::MapMemoryRequest request;
  if (!stream.Read(&request)) return absl::OkStatus();
  GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard, request.incarnation()));
  return ServeThroughMemory(
      shard, [&](const v1::MapMemoryResponse& response) { stream.Write(response); },
      [&] { return call.IsCancelled(); });
}

absl::Status ServeRows(const std::shared_ptr<Shard>& shard, FetchTurns& turns, RowStream& stream) {
  std::unique_ptr<FetchTurns::Turn> turn;
  for (v1::ServeRowsRequest request; stream.Read(&request);) {
    turn.reset();
    GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard, request.incarnation()));
    GRADSUM_ASSIGN_OR_RETURN(const v1::ServeRowsResponse response,
                             shard->ServeRows(std::exchange(request, {})));
    if (IsLargeFetch(response)) {
      turn = std::make_unique<FetchTurns::Turn>(turns, shard->layout().shards());
    }
    if (!stream.Write(response)) break;
  }
  return absl::OkStatus();
}

// Registers its methods as generated code does, which has no blocking handlers on raw buffers.
class ShardService final : public grpc::Service {
 public:
  explicit ShardService(ShardGate gate) : gate_(std::move(gate)) {
    Add(kPushMethod, std::function(ServePushes));
    Add(kPullMethod, std::function(ServePulls));
    Add(kMapMemoryMethod, std::function(ServeMapMemory));
    Add(kServeRowsMethod,
        std::function([this](const std::shared_ptr<Shard>& shard,
                             const grpc::ServerContext& /*call*/,
                             RowStream& stream) { return ServeRows(shard, turns_, stream); }));
  }

 private:
  template <typename Out, typename In>
  void Add(const char* method,
           std::function<absl::Status(const std::shared_ptr<Shard>&, const grpc::ServerContext&,
                                      grpc::ServerReaderWriter<Out, In>&)>
               serve) {
    const auto handle = [serve = std::move(serve)](ShardService* service, grpc::ServerContext* call,
                                                   grpc::ServerReaderWriter<Out, In>* stream) {
      const absl::StatusOr<std::shared_ptr<Shard>> shard = service->gate_.Enter(*call);
      return ToRpc(shard.ok() ? serve(*shard, *call, *stream) : shard.status());
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        method, grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<ShardService, In, Out>(handle, this)));
  }

  const ShardGate gate_;
  FetchTurns turns_;
};

class StateService final : public v1::StateService::Service {
 public:
  explicit StateService(ShardGate gate) : gate_(std::move(gate)) {}

  grpc::Status ReadState(grpc::ServerContext* call, const v1::ReadStateRequest* request,
                         v1::ReadStateResponse* response) override {
    return Handle(*call, request->incarnation(), [&](Shard& shard) {
      absl::StatusOr<v1::ChunkState> state = shard.ReadHeld(request->version(), request->chunk());
      if (state.ok()) response->mutable_state()->Swap(&*state);
      return state.status();
    });
  }

  grpc::Status WriteState(grpc::ServerContext* call, const v1::WriteStateRequest* request,
                          v1::WriteStateResponse* /*response*/) override {
    return Handle(*call, request->incarnation(), [&](Shard& shard) {
      return shard.Restore(request->attempt(), request->chunk(), request->state());
    });
  }

 private:
  grpc::Status Handle(const grpc::ServerContext& call, uint64_t incarnation,
                      absl::FunctionRef<absl::Status(Shard&)> act) const {
    const absl::StatusOr<std::shared_ptr<Shard>> shard = gate_.Enter(call);
    const absl::Status status =
        shard.ok() ? CheckIncarnation(**shard, incarnation) : shard.status();
    return ToRpc(status.ok() ? act(**shard) : status);
  }

  const ShardGate gate_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeShardService(ShardGate gate) {
  return std::make_shared<ShardService>(std::move(gate));
}

std::shared_ptr<grpc::Service> MakeStateService(ShardGate gate) {
  return std::make_shared<StateService>(std::move(gate));
}

}  // namespace gradsum
