#include "server/rpc/shard_service.h"

#include <utility>
#include <vector>

#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include "common/base/status.h"
#include "common/wire/frame.h"
#include "common/wire/rpc_status.h"
#include "server/shard/shard.h"

namespace gradsum {
namespace {

using PushStream = grpc::ServerReaderWriter<v1::PushResponse, grpc::ByteBuffer>;
using PullStream = grpc::ServerReaderWriter<grpc::ByteBuffer, v1::PullRequest>;

absl::Status ServePushes(const std::shared_ptr<Shard>& shard, const grpc::ServerContext& /*call*/,
                         PushStream& stream) {
  // The one copy on receipt. It aligns the values, and stays in the cache for the sum.
  std::vector<float> scratch(shard->layout().chunk_size());
  v1::PushHeader header;
  v1::PushResponse response;
  for (grpc::ByteBuffer frame; stream.Read(&frame); frame.Clear()) {
    FrameReader reader(frame);
    GRADSUM_RETURN_IF_ERROR(reader.ReadHeader(header));
    GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard, header.incarnation()));
    if (!shard->Owns(header.chunk())) {
      return absl::OutOfRangeError("a push names another shard's chunk");
    }
    const auto values = absl::MakeSpan(scratch.data(), shard->layout().Chunk(header.chunk()).size);
    GRADSUM_RETURN_IF_ERROR(reader.ReadValues(values));
    response.set_taken(response.taken() + 1);
    if (header.acknowledge() && !stream.Write(response)) break;
    GRADSUM_RETURN_IF_ERROR(shard->Push(header, values));
  }
  return absl::OkStatus();
}

absl::Status ServePulls(const std::shared_ptr<Shard>& shard, const grpc::ServerContext& call,
                        PullStream& stream) {
  const auto cancelled = [&] { return call.IsCancelled(); };
  const Layout& layout = shard->layout();
  for (v1::PullRequest request; stream.Read(&request);) {
    GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard, request.incarnation()));
    if (!shard->Owns(shard->index())) return absl::OutOfRangeError("this shard has no chunk");
    v1::PullHeader header;
    header.set_version(request.version());
    for (int64_t chunk = shard->index(); chunk < layout.chunks() && !header.superseded();
         chunk += layout.shards()) {
      const std::optional<int> slot = shard->AwaitChunk(request.version(), chunk, cancelled);
      header.set_chunk(chunk);
      header.set_superseded(!slot);
      const auto values = slot ? shard->Weights(*slot, chunk) : absl::Span<const float>();
      if (!stream.Write(MakeFrame(header, values, shard))) return absl::OkStatus();
    }
  }
  return absl::OkStatus();
}

// Registers its methods as generated code does, which has no blocking handlers on raw buffers.
class ShardService final : public grpc::Service {
 public:
  explicit ShardService(ShardGate gate) : gate_(std::move(gate)) {
    Add(kPushMethod, ServePushes);
    Add(kPullMethod, ServePulls);
  }

 private:
  template <typename Out, typename In>
  void Add(const char* method,
           absl::Status (*serve)(const std::shared_ptr<Shard>&, const grpc::ServerContext&,
                                 grpc::ServerReaderWriter<Out, In>&)) {
    const auto handle = [serve](ShardService* service, grpc::ServerContext* call,
                                grpc::ServerReaderWriter<Out, In>* stream) {
      const absl::StatusOr<std::shared_ptr<Shard>> shard = service->gate_.Enter(*call);
      return ToRpc(shard.ok() ? serve(*shard, *call, *stream) : shard.status());
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        method, grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<ShardService, In, Out>(handle, this)));
  }

  const ShardGate gate_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeShardService(ShardGate gate) {
  return std::make_shared<ShardService>(std::move(gate));
}

}  // namespace gradsum
