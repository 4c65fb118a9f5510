#include "server/rpc/shard_service.h"

#include <atomic>
#include <string>
#include <utility>
#include <vector>

#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include "common/base/status.h"
#include "common/wire/frame.h"
#include "server/shard/shard.h"

namespace gradsum {
namespace {

using PushStream = grpc::ServerReaderWriter<v1::PushResponse, grpc::ByteBuffer>;
using PullStream = grpc::ServerReaderWriter<grpc::ByteBuffer, v1::PullRequest>;

absl::Status ServePushes(const std::shared_ptr<Shard>& shard, PushStream& stream) {
  // The one copy on receipt. It aligns the values, and stays in the cache for the sum.
  std::vector<float> scratch(shard->layout().chunk_size());
  v1::PushHeader header;
  v1::PushResponse response;
  for (grpc::ByteBuffer frame; stream.Read(&frame); frame.Clear()) {
    FrameReader reader(frame);
    GRADSUM_RETURN_IF_ERROR(reader.ReadHeader(header));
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

absl::Status ServePulls(const std::shared_ptr<Shard>& shard, PullStream& stream) {
  // If the worker goes away, the next attempt or the end of the job ends the wait.
  const std::atomic<bool> never = false;
  const Layout& layout = shard->layout();
  for (v1::PullRequest request; stream.Read(&request);) {
    v1::PullHeader header;
    header.set_version(request.version());
    for (int64_t chunk = shard->index(); chunk < layout.chunks() && !header.superseded();
         chunk += layout.shards()) {
      const std::optional<int> slot = shard->AwaitChunk(request.version(), chunk, never);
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
  explicit ShardService(std::function<std::shared_ptr<Shard>()> shard) : shard_(std::move(shard)) {
    Add(kPushMethod, ServePushes);
    Add(kPullMethod, ServePulls);
  }

 private:
  template <typename Out, typename In>
  void Add(const char* method, absl::Status (*serve)(const std::shared_ptr<Shard>&,
                                                     grpc::ServerReaderWriter<Out, In>&)) {
    const auto handle = [serve](ShardService* service, grpc::ServerContext*,
                                grpc::ServerReaderWriter<Out, In>* stream) {
      const std::shared_ptr<Shard> shard = service->shard_();
      const absl::Status status =
          shard ? serve(shard, *stream) : absl::UnavailableError("the shard is not set up");
      return grpc::Status(static_cast<grpc::StatusCode>(status.code()),
                          std::string(status.message()));
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        method, grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<ShardService, In, Out>(handle, this)));
  }

  const std::function<std::shared_ptr<Shard>()> shard_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeShardService(std::function<std::shared_ptr<Shard>()> shard) {
  return std::make_shared<ShardService>(std::move(shard));
}

}  // namespace gradsum
