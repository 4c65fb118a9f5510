#include "tests/end_to_end/harness/reserved_port.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace gradsum::test {

ReservedPort::ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in name = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof name;
  // Linux lets sockets with this option share a port while at most one of them listens.
  const int reuse = 1;
  if (setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) != 0 ||
      bind(socket_, reinterpret_cast<sockaddr*>(&name), size) != 0 ||
      getsockname(socket_, reinterpret_cast<sockaddr*>(&name), &size) != 0) {
    throw std::system_error(errno, std::generic_category(), "reserving a port");
  }
  address_ = "127.0.0.1:" + std::to_string(ntohs(name.sin_port));
}

ReservedPort::~ReservedPort() { close(socket_); }

}  // namespace gradsum::test
