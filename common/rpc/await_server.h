#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <absl/types/span.h>

#include "common/rpc/network.h"

namespace gradsum {

// Waits until a server at `address` completes a handshake, and returns the candidate that worked.
// Fails with kDeadlineExceeded on a timeout or once `cancelled` says so. Fails with
// kInvalidArgument, listing what to check, if a server is there and keeps refusing every candidate.
absl::StatusOr<Credentials> AwaitServer(const Address& address,
                                        absl::Span<const Credentials> candidates,
                                        absl::Duration timeout,
                                        absl::FunctionRef<bool()> cancelled);

// Like AwaitServer, but the errors give advice for a shard.
absl::Status AwaitShard(const ShardContact& contact, absl::Duration timeout,
                        absl::FunctionRef<bool()> cancelled);

// Says in an error which shard it came from.
absl::Status AtShard(const absl::Status& status, int shard, const ShardContact& contact);

}  // namespace gradsum
