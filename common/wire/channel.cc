#include "common/wire/channel.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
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
      {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
      // A stream may be silent for as long as the slowest worker computes.
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
  };
}

}  // namespace

std::shared_ptr<grpc::Channel> MakeChannel(const Address& address, const Network& network) {
  grpc::ChannelArguments arguments;
  for (const auto& [key, value] : SettingsOfBothEnds(network)) arguments.SetInt(key, value);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Otherwise channels to one address share a connection, and control waits behind tensors.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The retry layer would hold on to sent chunks.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Processes start in any order, and a name may not resolve until its pod exists.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  const auto credentials = network.credentials.ForChannel(arguments);
  return grpc::CreateCustomChannel("dns:///" + address.ToString(), credentials, arguments);
}

absl::Status AwaitConnection(grpc::Channel& channel, const Address& address,
                             const Credentials& credentials, absl::Duration timeout,
                             absl::FunctionRef<bool()> cancelled) {
  const absl::Time deadline = absl::Now() + timeout;
  absl::Time next_diagnosis = absl::Now() + absl::Milliseconds(500);
  while (!cancelled() && absl::Now() < deadline) {
    const absl::Time next_look = std::min(deadline, absl::Now() + absl::Milliseconds(100));
    if (channel.WaitForConnected(absl::ToChronoTime(next_look))) return absl::OkStatus();
    if (absl::Now() < next_diagnosis || channel.GetState(false) != GRPC_CHANNEL_TRANSIENT_FAILURE) {
      continue;
    }
    if (const auto cause = credentials.DiagnoseHandshake(address)) {
      return absl::InvalidArgumentError(*cause);
    }
    next_diagnosis = absl::Now() + absl::Seconds(5);
  }
  return absl::DeadlineExceededError(absl::StrCat("nothing answered at ", address.ToString(),
                                                  " within ", absl::FormatDuration(timeout)));
}

absl::Status AwaitShard(grpc::Channel& channel, const ShardContact& contact, absl::Duration timeout,
                        absl::FunctionRef<bool()> cancelled) {
  absl::Status status =
      AwaitConnection(channel, contact.address, contact.network.credentials, timeout, cancelled);
  if (!absl::IsDeadlineExceeded(status)) return status;
  return absl::DeadlineExceededError(
      absl::StrCat(status.message(), "; check that shard's --listen and --advertise"));
}

void ConfigureServer(grpc::ServerBuilder& builder, const Network& network) {
  for (const auto& [key, value] : SettingsOfBothEnds(network)) {
    builder.AddChannelArgument(key, value);
  }
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // Otherwise a second server would bind the same port and take half of the workers.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
}

}  // namespace gradsum
