#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <absl/types/span.h>

#include "common/wire/network.h"

namespace gradsum {

// Waits until a server at `address` completes a handshake with one of `candidates`, and returns
// that one. Fails with kDeadlineExceeded, also once `cancelled` says so. Fails with
// kInvalidArgument, listing what to check, if a server is there and keeps refusing all of them.
absl::StatusOr<Credentials> AwaitServer(const Address& address,
                                        absl::Span<const Credentials> candidates,
                                        absl::Duration timeout,
                                        absl::FunctionRef<bool()> cancelled);

// The same, with advice for a shard.
absl::Status AwaitShard(const ShardContact& contact, absl::Duration timeout,
                        absl::FunctionRef<bool()> cancelled);

}  // namespace gradsum
