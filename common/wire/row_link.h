#pragma once

#include <memory>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/wire/network.h"
#include "gradsum/v1/shard.pb.h"

namespace gradsum {

// Carries the rows of tables to and from one shard. Sending to every shard before receiving from
// any lets them work side by side. One thread at a time. Errors are as in ShardLink.
class RowLink {
 public:
  virtual ~RowLink() = default;

  virtual absl::Status Connect(absl::Duration timeout) = 0;

  // A large request must not follow one whose large response has yet to be received, and none
  // may follow a fetch until then.
  virtual absl::Status Send(v1::ServeRowsRequest request) = 0;
  // The response to the oldest request that has had none.
  virtual absl::StatusOr<v1::ServeRowsResponse> Receive() = 0;

  virtual bool uses_network() const = 0;
};

// The worker follows such a response with an empty request, to say that it has arrived.
inline bool IsLargeFetch(const v1::ServeRowsResponse& response) {
  return response.version() == 0 && response.rows().values().size() >= 256 << 10;
}

inline constexpr char kServeRowsMethod[] = "/gradsum.v1.ShardService/ServeRows";

std::unique_ptr<RowLink> MakeGrpcRowLink(const ShardContact& contact, int shard);

}  // namespace gradsum
