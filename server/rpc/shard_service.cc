#include "server/rpc/shard_service.h"

#include <memory>
#include <utility>

#include "common/base/status.h"
#include "common/rpc/row_link.h"
#include "common/rpc/rpc_status.h"
#include "gradsum/v1/shard.grpc.pb.h"
#include "server/rpc/fetch_turns.h"
#include "server/rpc/shared_service.h"
#include "server/rpc/step_calls.h"

namespace gradsum {
namespace {

using Generated = v1::ShardService;
using MapMemoryStream = grpc::ServerReaderWriter<v1::MapMemoryResponse, v1::MapMemoryRequest>;
using RowStream = grpc::ServerReaderWriter<v1::ServeRowsResponse, v1::ServeRowsRequest>;

// The calls of a step are served on the queue. The two others have a thread each.
class ShardService final
    : public Generated::WithRawMethod_Push<
          Generated::WithRawMethod_Pull<Generated::WithAsyncMethod_Exchange<Generated::Service>>>,
      public QueuedService {
 public:
  explicit ShardService(ShardGate gate) : gate_(std::move(gate)) {}

  void AcceptCalls(const CallQueue& queue) override {
    Accept<PushCall>(queue, &ShardService::RequestPush);
    Accept<PullCall>(queue, &ShardService::RequestPull);
    Accept<ExchangeCall>(queue, &ShardService::RequestExchange);
  }

  grpc::Status MapMemory(grpc::ServerContext* call, MapMemoryStream* stream) override {
    return ToRpc(ServeMapMemory(*call, *stream));
  }

  grpc::Status ServeRows(grpc::ServerContext* call, RowStream* stream) override {
    return ToRpc(AnswerRowRequests(*call, *stream));
  }

 private:
  template <typename Call>
  void Accept(const CallQueue& queue, auto request_method) {
    const auto request = [this, request_method, completions = queue.queue()](
                             grpc::ServerContext* call, typename Call::Stream* stream, void* tag) {
      (this->*request_method)(call, stream, completions, completions, tag);
    };
    Call::template AcceptAll<Call>(std::make_shared<typename Call::Source>(
        typename Call::Source{request, gate_, queue.ticket()}));
  }

  absl::Status ServeMapMemory(const grpc::ServerContext& call, MapMemoryStream& stream) const {
    GRADSUM_ASSIGN_OR_RETURN(const std::shared_ptr<Shard> shard, gate_.Enter(call));
    v1::MapMemoryRequest request;
    if (!stream.Read(&request)) return absl::OkStatus();
    GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard, request.incarnation()));
    return ServeThroughMemory(
        shard, [&](const v1::MapMemoryResponse& response) { stream.Write(response); },
        [&] { return call.IsCancelled(); });
  }

  absl::Status AnswerRowRequests(const grpc::ServerContext& call, RowStream& stream) {
    GRADSUM_ASSIGN_OR_RETURN(const std::shared_ptr<Shard> shard, gate_.Enter(call));
    std::unique_ptr<FetchTurns::Turn> turn;
    for (v1::ServeRowsRequest request; stream.Read(&request);) {
      turn.reset();
      GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard, request.incarnation()));
      GRADSUM_ASSIGN_OR_RETURN(const v1::ServeRowsResponse response,
                               shard->ServeRows(std::exchange(request, {})));
      if (IsLargeFetch(response)) {
        turn = std::make_unique<FetchTurns::Turn>(turns_, shard->layout().shards());
      }
      if (!stream.Write(response)) break;
    }
    return absl::OkStatus();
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
