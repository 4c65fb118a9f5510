#pragma once

#include <memory>
#include <vector>

#include <absl/status/statusor.h>

#include "common/wire/channel.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace gradsum {

// A gRPC server on one address, with the standard health service.
class Listener {
 public:
  // Refuses an address that the credentials don't guard. Each service checks its own calls.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(
      const Address& address, const Network& network,
      std::vector<std::shared_ptr<grpc::Service>> services);

  // Cancels all calls and waits for their handlers, which must not be blocked on anything else.
  ~Listener();

  // With the port that was picked, if 0 was asked for.
  const Address& address() const { return address_; }

 private:
  Listener() = default;

  Address address_;
  std::vector<std::shared_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace gradsum
