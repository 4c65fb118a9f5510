#include "common/rpc/channel.h"

#include <cstdlib>
#include <utility>
#include <vector>

#include <grpc/grpc.h>
#include <grpcpp/channel.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/server_builder.h>

namespace gradsum {
namespace {

std::vector<std::pair<const char*, int>> SettingsOfBothEnds(const Network& network) {
  // gRPC's own threads answer pings, so a slow step is not taken for a death. The last fifth of the
  // time is slack.
  const auto fifth = static_cast<int>(absl::ToInt64Milliseconds(network.peer_timeout / 5));
  return {
      {GRPC_ARG_KEEPALIVE_TIME_MS, fifth},
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 3 * fifth},
      // In newer gRPC this setting bounds the wait for a ping's answer, at 60 s by default.
      {"grpc.http2.ping_timeout_ms", 3 * fifth},
      {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
      // A stream may be silent for as long as the slowest worker computes.
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
  };
}

}  // namespace

void PollConnectionsSeparately() {
  std::vector<const char*> added;
  // The second setting is for pings on a connection that no thread is waiting on.
  for (const auto& [name, value] :
       {std::pair("GRPC_POLL_STRATEGY", "poll"),
        std::pair("GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS", "100")}) {
    if (std::getenv(name) == nullptr) setenv(added.emplace_back(name), value, /*replace=*/0);
  }
  // gRPC reads them now, and no longer needs them. They are not for the task's own libraries.
  grpc_init();
  for (const char* name : added) unsetenv(name);
}

std::shared_ptr<grpc::Channel> MakeChannel(const Address& address, const Network& network) {
  grpc::ChannelArguments arguments;
  for (const auto& [key, value] : SettingsOfBothEnds(network)) arguments.SetInt(key, value);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Otherwise channels to one address share a connection, and control waits behind tensors.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The retry layer would hold on to sent chunks.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  const auto credentials = network.credentials.ForChannel(arguments);
  return grpc::CreateCustomChannel("dns:///" + address.ToString(), credentials, arguments);
}

void ConfigureServer(grpc::ServerBuilder& builder, const Network& network) {
  // Never undone. gRPC would shut down with the last server, and after a write that had to wait,
  // that can take ten seconds.
  grpc_init();
  for (const auto& [key, value] : SettingsOfBothEnds(network)) {
    builder.AddChannelArgument(key, value);
  }
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // A connection that says nothing holds a descriptor for this long.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 30'000);
}

}  // namespace gradsum
