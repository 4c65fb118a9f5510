#pragma once

#include <memory>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/rpc/network.h"
#include "gradsum/v1/shard.pb.h"

namespace gradsum {

// Carries the rows of tables to and from one shard. Sending to every shard before receiving from
// any lets them work side by side. One thread at a time. Errors are as in ShardLink.
class RowLink {
 public:
  virtual ~RowLink() = default;

  virtual absl::Status Connect(absl::Duration timeout) = 0;

  // While a large response is outstanding, no large request may be sent. While a fetch's response
  // is outstanding, no request may be sent at all.
  virtual absl::Status Send(v1::ServeRowsRequest request) = 0;
  // The response to the oldest unanswered request.
  virtual absl::StatusOr<v1::ServeRowsResponse> Receive() = 0;

  virtual bool uses_network() const = 0;
};

// The worker follows a large fetch's response with an empty request, as a receipt.
inline bool IsLargeFetch(const v1::ServeRowsResponse& response) {
  return response.version() == 0 && response.rows().values().size() >= 256 << 10;
}

std::unique_ptr<RowLink> MakeGrpcRowLink(const ShardContact& contact, int shard);

}  // namespace gradsum
