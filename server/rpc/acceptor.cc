#include "server/rpc/acceptor.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "common/base/log.h"
#include "common/rpc/socket_address.h"

namespace gradsum {
namespace {

// Descriptors that are left for the run's files.
constexpr rlim_t kReserve = 64;

// Returns 0 or an errno.
int Listen(const Address& address, UniqueFd& listener) {
  const SocketAddresses found = LookUp(address);
  if (!found) return EADDRNOTAVAIL;
  // A name's IPv4 address comes first, so that two servers on "localhost" collide.
  const addrinfo* chosen = found.get();
  for (const addrinfo* one = chosen; one != nullptr && chosen->ai_family != AF_INET;
       one = one->ai_next) {
    if (one->ai_family == AF_INET) chosen = one;
  }
  listener = UniqueFd(socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!listener.valid()) return errno;
  const auto set = [&](int level, int option, int value) {
    setsockopt(listener.get(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Accepted connections inherit TCP_NODELAY.
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  const bool listens = bind(listener.get(), chosen->ai_addr, chosen->ai_addrlen) == 0 &&
                       listen(listener.get(), SOMAXCONN) == 0;
  return listens ? 0 : errno;
}

// Each worker takes several descriptors, and the usual soft limit is 1,024.
rlim_t RaiseDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised = {limit.rlim_max, limit.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Bind(const Address& address) {
  UniqueFd listener;
  // A wildcard address covers IPv6 too, if the host has IPv6.
  int error = address.IsWildcard() ? Listen({"::", address.port}, listener) : EAFNOSUPPORT;
  if (error != 0 && error != EADDRINUSE) error = Listen(address, listener);
  if (error == 0) return std::unique_ptr<Acceptor>(new Acceptor(std::move(listener)));
  const char* reason =
      error == EADDRNOTAVAIL ? "the address is not one of this host's" : strerror(error);
  return absl::UnavailableError(absl::StrCat("can't listen on ", address.ToString(), ": ",
                                             error == EADDRINUSE ? "the port is in use" : reason));
}

Acceptor::~Acceptor() {
  thread_.request_stop();
  shutdown(socket_.get(), SHUT_RDWR);
}

int Acceptor::port() const {
  // The port is at the same place in an IPv4 address.
  sockaddr_in6 own = {};
  socklen_t size = sizeof own;
  getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&own), &size);
  return ntohs(own.sin6_port);
}

void Acceptor::Start(Handler handler) {
  thread_ = std::jthread([this, handler = std::move(handler),
                          limit = RaiseDescriptorLimit()](const std::stop_token& stop) {
    for (bool warned = false; !stop.stop_requested();) {
      const int connection = accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (connection < 0) {
        if (!stop.stop_requested()) absl::SleepFor(absl::Milliseconds(20));
      } else if (static_cast<rlim_t>(connection) + kReserve < limit) {
        handler(socket_.get(), connection);
      } else {
        // A new descriptor is the lowest free one, so few are left.
        close(connection);
        if (std::exchange(warned, true)) continue;
        LogWarning(absl::StrCat("turning connections away, as nearly all ", limit,
                                " file descriptors are in use; raise `ulimit -Hn`"));
      }
    }
  });
}

}  // namespace gradsum
