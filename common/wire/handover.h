#pragma once

#include <string>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "common/base/unique_fd.h"

// Hands a worker's memory to a shard over an abstract Unix socket. Such a socket can be reached
// only from its own network namespace, which makes it the test for being on one host. Its name is
// no secret there, so each side also requires that the other runs as the same user.

namespace gradsum {

// One side's ends of the two streams that go with the memory.
struct SharingSockets {
  UniqueFd pushes;
  UniqueFd pulls;
};

// The worker's side. Fails at once if no such socket is here.
absl::StatusOr<SharingSockets> HandOverMemory(const std::string& name, int memory);

// The shard's side.
class HandoverSocket {
 public:
  struct Received {
    UniqueFd memory;
    SharingSockets sockets;
  };

  static absl::StatusOr<HandoverSocket> Listen();

  const std::string& name() const { return name_; }

  // Waits for one worker. `cancelled` is asked now and then.
  absl::StatusOr<Received> Receive(absl::FunctionRef<bool()> cancelled) const;

 private:
  UniqueFd socket_;
  std::string name_;
};

}  // namespace gradsum
