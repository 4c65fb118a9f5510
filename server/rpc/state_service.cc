#include <utility>

#include "common/rpc/rpc_status.h"
#include "gradsum/v1/shard.grpc.pb.h"
#include "server/rpc/shard_service.h"

namespace gradsum {
namespace {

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

std::shared_ptr<grpc::Service> MakeStateService(ShardGate gate) {
  return std::make_shared<StateService>(std::move(gate));
}

}  // namespace gradsum
