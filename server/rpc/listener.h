#pragma once

#include <memory>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>

#include "common/base/unique_fd.h"
#include "common/rpc/address.h"
#include "common/rpc/channel.h"
#include "server/rpc/call_queue.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace gradsum {

// A gRPC server on one address, with the standard health and reflection services.
class Listener {
 public:
  // Refuses an address that the credentials don't guard. Each service checks its own calls.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(
      const Address& address, const Network& network,
      std::vector<std::shared_ptr<grpc::Service>> services);

  // A listener with only the standard services, for probes that know neither TLS nor the token.
  static absl::StatusOr<std::unique_ptr<Listener>> StartForProbes(const Address& address);

  // Sets the health of the service name "ready". The empty name is always SERVING.
  void SetReady(bool ready);

  // Cancels all calls and waits for their handlers, which must not be blocked on anything else.
  ~Listener();

  // With the port that was picked, if 0 was asked for.
  const Address& address() const { return address_; }

 private:
  Listener() = default;

  // `flag` names the flag that gave the address.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(
      const Address& address, const char* flag, const Network& network,
      std::vector<std::shared_ptr<grpc::Service>> services);

  Address address_;
  std::vector<std::shared_ptr<grpc::Service>> services_;
  // Null if there is no QueuedService.
  std::unique_ptr<CallQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  // gRPC's own listening socket stops accepting for good once descriptors have run out, and lets
  // connections use up the descriptors that a checkpoint needs.
  UniqueFd socket_;
  std::jthread accepting_;
};

}  // namespace gradsum
