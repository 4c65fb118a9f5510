#include "server/job_server.h"

#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/step/protocol.h"
#include "common/wire/grpc_shard_link.h"
#include "server/checkpoint/model_file.h"
#include "server/rpc/coordinator_service.h"
#include "server/rpc/shard_service.h"
#include "server/shard/local_shard_link.h"

namespace gradsum {
namespace {

constexpr absl::Duration kShardDialTime = absl::Seconds(10);

}  // namespace

JobServer::JobServer(const Options& options)
    : listen_(options.listen), host_(options.job, options.coordinator), shard_(options.shard_gpu) {}

absl::StatusOr<std::unique_ptr<JobServer>> JobServer::Start(const Options& options) {
  std::unique_ptr<JobServer> server(new JobServer(options));
  JobServer& self = *server;
  MemberHandlers handlers = {.worker = [&self](auto& stream) { self.host_.ServeWorker(stream); },
                             .shard = [&self](auto& stream) { self.ServeShard(stream); }};
  handlers.introduction.set_task(options.job.task());
  handlers.introduction.set_loopback_only(options.listen.IsLoopback());
  const auto shard_for_peers = [&self, on_host = options.shard_gpu < 0] {
    return on_host ? self.shard_.shard() : nullptr;
  };
  GRADSUM_ASSIGN_OR_RETURN(self.folder_, RunFolder::Claim(options.out));
  GRADSUM_ASSIGN_OR_RETURN(self.listener_,
                           Listener::Start(options.listen, {MakeCoordinatorService(handlers),
                                                            MakeShardService(shard_for_peers)}));
  GRADSUM_ASSIGN_OR_RETURN(MetricsLog log, MetricsLog::Create(self.folder_->metrics_path()));
  GRADSUM_RETURN_IF_ERROR(self.folder_->Describe(options.job, self.address()));
  self.host_.Open(std::move(log));
  self.shard_thread_ = std::jthread([&self, channel = self.listener_->InProcessChannel()] {
    // How the job ended is RunToEnd's to report.
    self.shard_.Run(OpenServeStream(channel), v1::ShardHello()).IgnoreError();
  });
  return server;
}

JobServer::~JobServer() { Abort(absl::CancelledError("the server stopped")); }

absl::Status JobServer::RunToEnd() {
  return host_.RunToEnd([this](const auto& save, const auto& kept) { return Save(save, kept); });
}

Address JobServer::AddressOf(const v1::Endpoint& shard) const {
  return Resolve(shard, listen_.IsWildcard() ? Address{"localhost"} : listen_);
}

void JobServer::ServeShard(MessageStream<v1::ServeRequest, v1::ServeResponse>& stream) {
  v1::ServeRequest first;
  if (!stream.Read(first)) return;
  // The final weights are pulled from here, and the end of the job is too late to find that they
  // can't be.
  if (const v1::Endpoint& endpoint = first.hello().endpoint(); endpoint.port() != 0) {
    const Address address = AddressOf(endpoint);
    const absl::Status reached =
        AwaitConnection(*MakeChannel(address), address, kShardDialTime, /*cancelled=*/false);
    if (!reached.ok()) {
      const absl::Status refusal =
          BadInput("the server can't reach the shard that is joining: ", reached.message(),
                   "; check that shard's --listen and --advertise");
      LogWarning(refusal.message());
      v1::ServeResponse response;
      *response.mutable_stop() = ToOutcome(refusal);
      stream.Write(response);
      return;
    }
  }
  host_.ServeShard(stream, std::move(first));
}

absl::Status JobServer::Save(const SaveModel& save, const KeptStore& kept) {
  const auto link_to = [&](const Layout& layout, int shard) {
    const v1::Endpoint& endpoint = save.setup.shards(shard);
    if (endpoint.port() == 0) return MakeLocalShardLink(shard_.shard(), /*pull_to_host=*/true);
    return MakeGrpcShardLink(AddressOf(endpoint), layout, shard, nullptr);
  };
  GRADSUM_RETURN_IF_ERROR(
      WriteModelFile(folder_->model_path(),
                     {save.setup.partition(), save.version, link_to,
                      [&](int tensor) -> absl::string_view { return kept.bytes(tensor); }}));
  LogInfo(absl::StrCat("wrote ", folder_->model_path().string()));
  return absl::OkStatus();
}

std::unique_ptr<WorkStream> JobServer::OpenLocalWorkStream() const {
  return OpenWorkStream(listener_->InProcessChannel());
}

std::unique_ptr<ShardLink> JobServer::LinkToOwnShard() {
  return MakeLocalShardLink(shard_.shard(), /*pull_to_host=*/false);
}

}  // namespace gradsum
