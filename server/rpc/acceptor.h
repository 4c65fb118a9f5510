#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include <absl/status/statusor.h>

#include "common/base/unique_fd.h"
#include "common/wire/address.h"

namespace gradsum {

// A listening TCP socket. gRPC's own stops accepting for good once descriptors have run out, and
// lets connections use up those that a checkpoint needs.
class Acceptor {
 public:
  // Gets the listening socket and a new connection, which it then owns.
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
