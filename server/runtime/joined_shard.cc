#include "server/runtime/joined_shard.h"

#include "common/base/log.h"
#include "common/base/periodic.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "server/rpc/listener.h"
#include "server/rpc/shard_service.h"
#include "server/runtime/shard_member.h"

namespace gradsum {
namespace {

absl::StatusOr<Termination> ServeOnce(const JoinOptions& options,
                                      const CoordinatorContact& contact) {
  ShardMember member("cpu");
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
