#pragma once

#include <memory>
#include <vector>

#include <absl/status/statusor.h>

#include "common/wire/channel.h"
#include "server/rpc/acceptor.h"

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

  // For probes that know neither TLS nor the token. It has nothing else to serve, or to guard.
  static absl::StatusOr<std::unique_ptr<Listener>> StartForProbes(const Address& address);

  // What the health service says of the name "ready". Of the empty name it always says SERVING.
  void SetReady(bool ready);

  // Cancels all calls and waits for their handlers, which must not be blocked on anything else.
  ~Listener();

  // With the port that was picked, if 0 was asked for.
  const Address& address() const { return address_; }

 private:
  Listener() = default;

  // `flag` is the one that gave the address.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(
      const Address& address, const char* flag, const Network& network,
      std::vector<std::shared_ptr<grpc::Service>> services);

  Address address_;
  std::vector<std::shared_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace gradsum
