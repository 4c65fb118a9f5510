#include "common/rpc/await_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include <absl/time/clock.h>
#include <grpcpp/channel.h>

#include "common/base/status.h"
#include "common/base/unique_fd.h"
#include "common/rpc/channel.h"
#include "common/rpc/socket_address.h"

namespace gradsum {
namespace {

constexpr absl::Duration kBetweenLooks = absl::Milliseconds(100);
constexpr int kProbeMillis = 250;
// A server that starts or stops can make one handshake fail.
constexpr int kRefusalsInARow = 3;

// Uses a new channel, since an old channel backs off for minutes after a name was not found. A
// frozen server leaves the state at GRPC_CHANNEL_CONNECTING.
grpc_connectivity_state TryHandshake(const Address& address, const Credentials& credentials,
                                     absl::FunctionRef<bool()> given_up) {
  const absl::Time end = absl::Now() + absl::Seconds(15);
  const auto channel = MakeChannel(address, {credentials});
  while (true) {
    const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY || state == GRPC_CHANNEL_TRANSIENT_FAILURE || given_up() ||
        absl::Now() > end) {
      return state;
    }
    channel->WaitForStateChange(state, absl::ToChronoTime(absl::Now() + kBetweenLooks));
  }
}

// A tunnel or proxy with no server behind it takes a connection too, but hangs up.
bool KeepsConnection(const addrinfo& to) {
  const UniqueFd probe(socket(to.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), to.ai_addr, to.ai_addrlen) != 0 && errno != EINPROGRESS) return false;
  pollfd connected = {probe.get(), POLLOUT};
  pollfd hung_up = {probe.get(), POLLRDHUP};
  return poll(&connected, 1, kProbeMillis) == 1 && poll(&hung_up, 1, kProbeMillis) == 0;
}

bool HasListener(const Address& address) {
  const SocketAddresses addresses = LookUp(address);
  for (const addrinfo* one = addresses.get(); one != nullptr; one = one->ai_next) {
    if (KeepsConnection(*one)) return true;
  }
  return false;
}

absl::Status Refusal(const Address& address) {
  return BadInput(
      "the server at ", address.ToString(),
      " and this process don't accept each other. Check that:\n"
      "- it is the job's server, and not another program;\n"
      "- both have the same token, in GRADSUM_TOKEN or --token-file;\n"
      "- with no token, the same user has started both on one host, or the server has --insecure;\n"
      "- with TLS files, both use them, each certificate is in date and from the other's --tls-ca, "
      "the server's has the name that is dialled or --tls-name, and under --mutual-tls this "
      "process has a client certificate");
}

}  // namespace

absl::StatusOr<Credentials> AwaitServer(const Address& address,
                                        absl::Span<const Credentials> candidates,
                                        absl::Duration timeout,
                                        absl::FunctionRef<bool()> cancelled) {
  const absl::Time deadline = absl::Now() + timeout;
  const auto given_up = [&] { return cancelled() || absl::Now() >= deadline; };
  absl::Duration pause = kBetweenLooks;
  for (int refusals = 0; !given_up(); pause = std::min(pause * 1.1, 5 * kBetweenLooks)) {
    bool all_failed = true;
    for (const Credentials& credentials : candidates) {
      const grpc_connectivity_state state = TryHandshake(address, credentials, given_up);
      if (state == GRPC_CHANNEL_READY) return credentials;
      all_failed = all_failed && state == GRPC_CHANNEL_TRANSIENT_FAILURE;
    }
    refusals = all_failed && HasListener(address) ? refusals + 1 : 0;
    if (refusals == kRefusalsInARow) return Refusal(address);
    if (refusals == 0) absl::SleepFor(pause);
  }
  return absl::DeadlineExceededError(absl::StrCat("nothing answered at ", address.ToString(),
                                                  " within ", absl::FormatDuration(timeout)));
}

absl::Status AwaitShard(const ShardContact& contact, absl::Duration timeout,
                        absl::FunctionRef<bool()> cancelled) {
  absl::Status status =
      AwaitServer(contact.address, {contact.network.credentials}, timeout, cancelled).status();
  if (!absl::IsDeadlineExceeded(status)) return status;
  return absl::DeadlineExceededError(
      absl::StrCat(status.message(), "; check that shard's --listen and --advertise"));
}

absl::Status AtShard(const absl::Status& status, int shard, const ShardContact& contact) {
  if (status.ok()) return status;
  return WithContext(status, "shard ", shard, " at ", contact.address.ToString());
}

}  // namespace gradsum
