#pragma once

#include <optional>

#include <absl/functional/function_ref.h>

#include "server/shard/shard.h"

// For a transport that gives each stream a thread, and so would rather wait than be called back.

namespace gradsum {

// Returns once the shard no longer needs `values`.
absl::Status PushAndWait(Shard& shard, const v1::PushHeader& header, Bytes values);

// Returns nothing if the version is gone, or if `cancelled`, which is asked now and then, says so.
std::optional<Bytes> PullAndWait(Shard& shard, uint64_t version, int64_t index,
                                 v1::PullRequest::Form form, absl::FunctionRef<bool()> cancelled);

}  // namespace gradsum
