#include "server/runtime/shard_member.h"

#include "common/base/log.h"
#include "common/base/periodic.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/tensor/compute_threads.h"
#include "server/rpc/listener.h"
#include "server/rpc/shard_service.h"

namespace gradsum {
namespace {

absl::StatusOr<Termination> ServeOnce(const JoinOptions& options,
                                      const CoordinatorContact& contact) {
  ShardMember member;
  const Address listen = options.listen.value_or(
      Address{.host = contact.job.loopback_only() ? "127.0.0.1" : "0.0.0.0"});
  const ShardGate gate = {contact.network.credentials, [&] { return member.shard(); }};
  GRADSUM_ASSIGN_OR_RETURN(
      const auto listener,
      Listener::Start(listen, contact.network, {MakeShardService(gate), MakeStateService(gate)}));

  const Address advertised = options.advertise.value_or(listener->address());
  v1::ShardHello hello;
  hello.mutable_endpoint()->set_host(advertised.host);
  hello.mutable_endpoint()->set_port(advertised.port != 0 ? advertised.port
                                                          : listener->address().port);
  hello.set_any_host(advertised.IsWildcard());

  if (advertised.IsLoopback() && !contact.job.loopback_only()) {
    LogWarning(absl::StrCat("workers on other hosts can't reach ", advertised.ToString()));
  }
  LogStatus(absl::StrCat("serving a shard on ", listener->address().ToString(), " for the job at ",
                         options.coordinator.ToString()));
  const Periodic signal_watch([&] {
    if (StopSignal() != 0) member.Leave();
  });
  options.set_ready(true);
  Termination termination = member.Run(OpenServeStream(contact), hello);
  options.set_ready(false);
  return termination;
}

}  // namespace

Termination ShardMember::Run(std::unique_ptr<ServeStream> stream, v1::ShardHello hello) {
  v1::ServeRequest request;
  hello.set_protocol(kProtocolVersion);
  *request.mutable_hello() = std::move(hello);
  stream->Write(request);
  {
    absl::MutexLock lock(&mutex_);
    stream_ = stream.get();
  }
  Termination termination = Serve(*stream);
  stream->Close();
  std::shared_ptr<Shard> shard;
  {
    absl::MutexLock lock(&mutex_);
    stream_ = nullptr;
    shard = shard_;
  }
  // Not under the lock: a push that holds a chunk may be waiting to send its report.
  if (shard) shard->Close();
  return termination;
}

void ShardMember::Leave() {
  absl::MutexLock lock(&mutex_);
  if (stream_ == nullptr || std::exchange(leaving_, true)) return;
  v1::ServeRequest request;
  request.mutable_leave();
  stream_->Write(request);
}

std::shared_ptr<Shard> ShardMember::shard() {
  absl::MutexLock lock(&mutex_);
  return shard_;
}

Termination ShardMember::Serve(ServeStream& stream) {
  bool finishing = false;
  for (v1::ServeResponse order; stream.Read(order);) {
    if (order.has_stop()) return {MarkAsFromServer(ToStatus(order.stop()))};
    if (order.has_rejoin()) return {absl::UnavailableError(order.rejoin().reason()), true};
    finishing = finishing || order.has_finishing();
    if (const std::shared_ptr<Shard> set_up = shard()) {
      set_up->Obey(order);
    } else if (order.has_setup()) {
      SetUp(order.setup());
    }
  }
  return {absl::UnavailableError("lost the connection to the coordinator"), true, finishing};
}

void ShardMember::SetUp(const v1::ShardSetup& setup) {
  KeepOperationsOnThisThread();
  auto shard = Shard::Create(setup, [this](const auto& report) { Send(report); });
  v1::ServeRequest answer;
  if (shard.ok()) {
    absl::MutexLock lock(&mutex_);
    shard_ = *std::move(shard);
    answer.mutable_done();
  } else {
    *answer.mutable_failure() = ToOutcome(shard.status());
  }
  Send(answer);
}

void ShardMember::Send(const v1::ServeRequest& request) {
  // A failed write shows up as the end of the stream in Serve.
  absl::MutexLock lock(&mutex_);
  if (stream_ != nullptr) stream_->Write(request);
}

absl::Status RunJoinedShard(const JoinOptions& options) {
  if (options.listen) {
    GRADSUM_RETURN_IF_ERROR(options.credentials.CheckMayListenOn(*options.listen));
  }
  uint64_t run_id = 0;
  for (Termination termination;;) {
    const absl::StatusOr<CoordinatorContact> contact = DialCoordinator(
        options.coordinator, options.credentials,
        termination.finishing ? kTimeForLastReply : options.connect_timeout, run_id);
    if (!contact.ok()) return termination.finishing ? absl::OkStatus() : contact.status();
    run_id = contact->job.run_id();
    GRADSUM_ASSIGN_OR_RETURN(termination, ServeOnce(options, *contact));
    if (!termination.rejoin) return termination.status;
    if (StopSignal() != 0) return StoppedBySignal();
    LogStatus(absl::StrCat("rejoining: ", termination.status.message()));
  }
}

}  // namespace gradsum
