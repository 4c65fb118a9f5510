#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include <absl/status/statusor.h>

#include "common/base/unique_fd.h"
#include "common/rpc/address.h"

namespace gradsum {

// A listening TCP socket. gRPC's own listener stops accepting for good once descriptors have run
// out, and lets connections use up the descriptors that a checkpoint needs.
class Acceptor {
 public:
  // Gets the listening socket and a new connection. The handler owns the connection.
  using Handler = std::function<void(int listener, int connection)>;

  static absl::StatusOr<std::unique_ptr<Acceptor>> Bind(const Address& address);
  ~Acceptor();

  int port() const;

  // Calls `handler` on a thread of its own from now on.
  void Start(Handler handler);

 private:
  explicit Acceptor(UniqueFd socket) : socket_(std::move(socket)) {}

  const UniqueFd socket_;
  std::jthread thread_;
};

}  // namespace gradsum
