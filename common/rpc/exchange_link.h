#pragma once

#include <memory>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "common/rpc/network.h"
#include "gradsum/v1/shard.pb.h"

namespace gradsum {

// Carries a worker's exchanges to the shard that answers them. It connects on first use. One thread
// at a time. Errors are as in ShardLink.
class ExchangeLink {
 public:
  virtual ~ExchangeLink() = default;

  // Returns the result over all workers. It is empty if the attempt was dropped, or once
  // `keeps_waiting`, which is asked every kExchangePatience, has said no.
  virtual absl::StatusOr<v1::ExchangeResponse> Exchange(
      v1::ExchangeRequest request, absl::FunctionRef<bool()> keeps_waiting) = 0;
};

std::unique_ptr<ExchangeLink> MakeGrpcExchangeLink(const ShardContact& contact, int shard);

}  // namespace gradsum
