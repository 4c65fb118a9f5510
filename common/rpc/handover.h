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
struct HandoverSockets {
  UniqueFd pushes;
  UniqueFd pulls;
};

// The worker's side. Fails at once if no such socket is here.
absl::StatusOr<HandoverSockets> HandOverMemory(const std::string& name, int memory);

// The shard keeps this lock for as long as it may write to the memory.
absl::StatusOr<UniqueFd> LockHandedMemory(const UniqueFd& memory);
// Waits until no shard has that lock. A frozen shard holds it, and may write when it wakes.
absl::Status AwaitMemoryReturned(int memory);

// The shard's side.
class HandoverSocket {
 public:
  struct Received {
    UniqueFd memory;
    HandoverSockets sockets;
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
