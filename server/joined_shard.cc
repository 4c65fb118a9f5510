#include "server/joined_shard.h"

#include "common/base/log.h"
#include "common/base/status.h"
#include "server/rpc/listener.h"
#include "server/rpc/shard_service.h"
#include "server/shard_member.h"

namespace gradsum {

absl::Status RunJoinedShard(const JoinOptions& options) {
  ShardMember member(/*gpu=*/-1);
  GRADSUM_ASSIGN_OR_RETURN(const CoordinatorContact contact,
                           DialCoordinator(options.coordinator, options.connect_timeout));
  const Address listen = options.listen.value_or(
      Address{.host = contact.job.loopback_only() ? "127.0.0.1" : "0.0.0.0"});
  GRADSUM_ASSIGN_OR_RETURN(
      const auto listener,
      Listener::Start(listen, {MakeShardService([&] { return member.shard(); })}));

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
  return member.Run(OpenServeStream(contact.channel), hello);
}

}  // namespace gradsum
