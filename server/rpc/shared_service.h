#pragma once

#include <memory>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "server/shard/shard.h"

namespace gradsum {

// The shard's side of common/rpc/shared_shard_link.h, for a worker that has been let in. Returns
// when the worker is gone or sends nonsense, or when `cancelled`, asked now and then, says so.
absl::Status ServeThroughMemory(const std::shared_ptr<Shard>& shard,
                                absl::FunctionRef<void(const v1::MapMemoryResponse&)> respond,
                                absl::FunctionRef<bool()> cancelled);

}  // namespace gradsum
