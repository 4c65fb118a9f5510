#include "server/runtime/job_server.h"

#include <csignal>
#include <random>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/fault_point.h"
#include "common/base/log.h"
#include "common/base/periodic.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/rpc/await_server.h"
#include "server/rpc/coordinator_service.h"
#include "server/rpc/shard_service.h"
#include "server/rpc/status_service.h"
#include "server/shard/local_shard_link.h"

namespace gradsum {
namespace {

constexpr absl::Duration kShardDialTime = absl::Seconds(10);
// How long members get to read their last message and hang up.
constexpr absl::Duration kFarewell = absl::Seconds(10);

}  // namespace

absl::StatusOr<std::unique_ptr<JobServer>> JobServer::Start(ServerOptions options) {
  Credentials& credentials = options.network.credentials;
  GRADSUM_RETURN_IF_ERROR(credentials.CheckMayListenOn(options.listen));
  if (credentials.is_plain() && !credentials.insecure()) {
    GRADSUM_ASSIGN_OR_RETURN(credentials, Credentials::OfThisUser());
  }
  std::unique_ptr<JobServer> server(new JobServer(options));
  JobServer& self = *server;
  GRADSUM_ASSIGN_OR_RETURN(self.folder_, RunFolder::Claim(options.out, options.locks_out));
  if (options.trace) {
    GRADSUM_ASSIGN_OR_RETURN(self.trace_, TraceFile::Create(*options.trace));
  }
  GRADSUM_RETURN_IF_ERROR(self.Incarnate());
  const MemberHandlers handlers = {
      .introduce = [&self] { return self.Introduce(); },
      .worker = [&self](auto& stream) { self.current()->host().ServeWorker(stream); },
      .shard = [&self](auto& stream) { self.ServeShard(stream); }};
  const ShardGate gate = {credentials, [&self] { return self.current()->shard(); }};
  const auto status = [&self] { return self.Status(); };
  if (options.metrics_listen) {
    GRADSUM_ASSIGN_OR_RETURN(self.metrics_,
                             MetricsEndpoint::Start(*options.metrics_listen, status));
    LogInfo(
        absl::StrCat("metrics are at http://", self.metrics_->address().ToString(), "/metrics"));
  }
  GRADSUM_ASSIGN_OR_RETURN(
      self.listener_,
      Listener::Start(options.listen, options.network,
                      {MakeCoordinatorService(handlers, credentials), MakeShardService(gate),
                       MakeStatusService(status, credentials)}));
  GRADSUM_RETURN_IF_ERROR(self.folder_->Describe(options.job, self.address()));
  return server;
}

JobServer::~JobServer() { to_local_worker_.Close(); }

absl::Status JobServer::Incarnate() {
  ServerOptions options = options_;
  RunIdentity& identity = options.coordinator.identity;
  identity.earlier = identity_;
  folder_->Follow();
  GRADSUM_ASSIGN_OR_RETURN(std::optional<StoredCheckpoint> resume,
                           folder_->FindResumePoint(options.job, identity.allowed_changes));
  // Drawn, not counted: a number that was never saved can't be used twice, even by another job.
  std::random_device entropy;
  options.coordinator.incarnation = std::uniform_int_distribution<uint64_t>(1)(entropy);
  options.coordinator.patience = options.network.peer_timeout;
  options.coordinator.trace = trace_ != nullptr;
  options.coordinator.restarted = identity_.has_value();
  options.coordinator.lineage = folder_->ReadLineage();
  options.coordinator.logged_steps = MetricsLog::LastStep(folder_->metrics_path());
  auto next =
      std::make_shared<Incarnation>(std::move(options), *folder_, trace_, std::move(resume));
  absl::MutexLock lock(&mutex_);
  current_.swap(next);
  return absl::OkStatus();
}

std::shared_ptr<Incarnation> JobServer::current() {
  absl::MutexLock lock(&mutex_);
  return current_;
}

absl::Status JobServer::RunToEnd() {
  const Periodic clock([this] {
    // After SIGTERM, a scheduler is likely to start the server again.
    if (StopSignal() != 0) current()->host().StopEarly({StoppedBySignal(), StopSignal() != SIGINT});
    current()->host().Tick();
  });
  while (true) {
    const std::shared_ptr<Incarnation> incarnation = current();
    Termination termination = incarnation->Run();
    if (termination.restart && (StopSignal() != 0 || !options_.coordinator.others_may_join)) {
      must_restart_ = StopSignal() == 0;
      termination.status = absl::CancelledError(termination.status.message());
    }
    termination.rejoin = termination.rejoin && options_.coordinator.others_may_join;
    if (termination.rejoin && StopSignal() == 0) {
      if (!termination.restart) LogWarning(termination.status.message());
      if (auto model = incarnation->host().Model()) identity_ = std::move(model);
      const absl::Status status = Incarnate();
      if (status.ok()) {
        if (!termination.restart) ++rollbacks_;
        incarnation->host().SendOff(termination, absl::ZeroDuration());
        continue;
      }
      termination = {status};
    }
    going_away_ = termination.rejoin;
    // Its workers end with it, so the next server need not wait for their state.
    if (!termination.rejoin && incarnation->host().TrainingHasBegun()) {
      folder_->WriteLineage({}).IgnoreError();
    }
    FaultPoint("farewell");
    incarnation->host().SendOff(termination, kFarewell);
    if (termination.status.ok()) Linger();
    return termination.status;
  }
}

void JobServer::Linger() const {
  if (options_.linger == absl::ZeroDuration()) return;
  LogInfo(absl::StrCat("the job has finished; answering for another ",
                       absl::FormatDuration(options_.linger)));
  const absl::Time end = absl::Now() + options_.linger;
  while (StopSignal() == 0 && absl::Now() < end) absl::SleepFor(Periodic::kInterval);
}

v1::JobStatus JobServer::Status() {
  v1::JobStatus status = current()->host().Status();
  status.set_rollbacks(rollbacks_);
  return status;
}

absl::StatusOr<v1::IntroduceResponse> JobServer::Introduce() const {
  if (going_away_) return absl::UnavailableError("the server is stopping");
  v1::IntroduceResponse introduction;
  introduction.set_run_id(folder_->run_id());
  introduction.set_task(options_.job.task());
  introduction.set_loopback_only(options_.listen.IsLoopback());
  introduction.set_peer_timeout_ms(absl::ToInt64Milliseconds(options_.network.peer_timeout));
  return introduction;
}

// Checkpoints and the final weights are read from the shard, so find out now if it can be reached.
absl::Status JobServer::CheckReachable(const v1::Endpoint& shard) const {
  if (shard.host().size() > kMaxNameBytes || shard.port() == 0) {
    return BadInput("it has no valid address");
  }
  const ShardContact contact = options_.ContactFor(shard, /*incarnation=*/0);
  GRADSUM_RETURN_IF_ERROR(Address::Parse(contact.address.ToString()).status());
  return AwaitShard(contact, kShardDialTime, [] { return StopSignal() != 0; });
}

void JobServer::ServeShard(MessageStream<v1::ServeRequest, v1::ServeResponse>& stream) {
  v1::ServeRequest first;
  if (!stream.Read(first)) return;
  const absl::Status reached = CheckReachable(first.hello().endpoint());
  if (reached.ok()) return current()->host().ServeShard(stream, std::move(first));
  if (StopSignal() != 0) return;
  const absl::Status refusal =
      BadInput("the server can't reach the shard that is joining: ", reached.message());
  LogWarning(refusal.message());
  v1::ServeResponse response;
  *response.mutable_stop() = ToOutcome(refusal);
  stream.Write(response);
}

std::unique_ptr<WorkStream> JobServer::OpenLocalWorkStream() {
  std::unique_ptr<WorkStream> stream = to_local_worker_.OtherEnd();
  local_worker_thread_ = std::jthread([this] { current()->host().ServeWorker(to_local_worker_); });
  return stream;
}

std::unique_ptr<ShardLink> JobServer::LinkToOwnShard() {
  return MakeLocalShardLink(current()->shard());
}

std::unique_ptr<RowLink> JobServer::LinkToOwnRows() { return MakeLocalRowLink(current()->shard()); }

}  // namespace gradsum
