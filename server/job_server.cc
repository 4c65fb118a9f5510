#include "server/job_server.h"

#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/wire/grpc_shard_link.h"
#include "server/checkpoint/model_file.h"
#include "server/rpc/coordinator_service.h"
#include "server/rpc/shard_service.h"
#include "server/shard/local_shard_link.h"

namespace gradsum {

JobServer::JobServer(const Options& options)
    : host_(options.job, options.coordinator), shard_(options.shard_gpu) {}

absl::StatusOr<std::unique_ptr<JobServer>> JobServer::Start(const Options& options) {
  std::unique_ptr<JobServer> server(new JobServer(options));
  JobServer& self = *server;
  const MemberHandlers handlers = {
      .worker = [&self](auto& stream) { self.host_.ServeWorker(stream); },
      .shard = [&self](auto& stream) { self.host_.ServeShard(stream); }};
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

absl::Status JobServer::Save(const SaveModel& save, const KeptStore& kept) {
  const auto link_to = [&](const Layout& layout, int shard) {
    const v1::Endpoint& endpoint = save.setup.shards(shard);
    if (endpoint.port() == 0) return MakeLocalShardLink(shard_.shard(), /*pull_to_host=*/true);
    const Address here = address().IsWildcard() ? Address{"localhost"} : address();
    return MakeGrpcShardLink(Resolve(endpoint, here), layout, shard, nullptr);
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
