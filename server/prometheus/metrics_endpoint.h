#pragma once

#include <functional>
#include <memory>

#include <absl/status/statusor.h>

#include "common/rpc/address.h"
#include "gradsum/v1/status.pb.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace gradsum {

// Serves /metrics over plain HTTP, without authentication. Adds no work to a step: each request
// calls `status`, on one of the endpoint's threads.
class MetricsEndpoint {
 public:
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(
      const Address& address, std::function<v1::JobStatus()> status);
  ~MetricsEndpoint();

  // With the port that was picked, if 0 was asked for.
  const Address& address() const { return address_; }

 private:
  MetricsEndpoint();

  Address address_;
  std::shared_ptr<prometheus::Collectable> source_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace gradsum
