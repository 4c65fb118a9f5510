#include "common/wire/probe_socket.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <future>
#include <memory>
#include <thread>

#include <absl/time/clock.h>

namespace gradsum {
namespace {

using AddressList = std::shared_ptr<const addrinfo>;

AddressList LookUp(const Address& address, absl::Time deadline) {
  std::packaged_task<AddressList()> task([address] {
    const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* list = nullptr;
    const std::string port = std::to_string(address.port);
    if (getaddrinfo(address.host.c_str(), port.c_str(), &hints, &list) != 0) return AddressList();
    return AddressList(list, freeaddrinfo);
  });
  std::future<AddressList> list = task.get_future();
  // getaddrinfo has no time limit and can't be cancelled.
  std::thread(std::move(task)).detach();
  const bool found = list.wait_until(absl::ToChronoTime(deadline)) == std::future_status::ready;
  return found ? list.get() : nullptr;
}

bool AwaitReady(pollfd watched, absl::Time deadline) {
  for (absl::Duration left; (left = deadline - absl::Now()) > absl::ZeroDuration();) {
    const timespec timeout = absl::ToTimespec(left);
    if (ppoll(&watched, 1, &timeout, nullptr) > 0) return true;
  }
  return false;
}

bool ConnectBy(int fd, const addrinfo& peer, absl::Time deadline) {
  if (connect(fd, peer.ai_addr, peer.ai_addrlen) == 0) return true;
  if (errno != EINPROGRESS || !AwaitReady({fd, POLLOUT}, deadline)) return false;
  int error = 0;
  socklen_t size = sizeof(error);
  return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) == 0 && error == 0;
}

}  // namespace

std::optional<ProbeSocket> ProbeSocket::Connect(const Address& address, absl::Time deadline) {
  if (absl::Now() >= deadline) return std::nullopt;
  const AddressList list = LookUp(address, deadline);
  for (const addrinfo* peer = list.get(); peer != nullptr; peer = peer->ai_next) {
    UniqueFd fd(socket(peer->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    // An address that drops packets must leave time for the next.
    const absl::Duration spared = (deadline - absl::Now()) * (peer->ai_next != nullptr ? 0.75 : 0);
    if (fd.valid() && ConnectBy(fd.get(), *peer, deadline - spared)) {
      return ProbeSocket(std::move(fd), deadline);
    }
  }
  return std::nullopt;
}

void ProbeSocket::Send(absl::string_view bytes) {
  while (!bytes.empty() && AwaitReady({fd_.get(), POLLOUT}, deadline_)) {
    const ssize_t sent = send(fd_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) return;
    if (sent > 0) bytes.remove_prefix(sent);
  }
}

std::string ProbeSocket::Receive() {
  char buffer[4096];
  while (AwaitReady({fd_.get(), POLLIN}, deadline_)) {
    const ssize_t size = recv(fd_.get(), buffer, sizeof(buffer), 0);
    if (size > 0) return {buffer, static_cast<size_t>(size)};
    if (size == 0 || errno != EAGAIN) return "";
  }
  timed_out_ = true;
  return "";
}

}  // namespace gradsum
