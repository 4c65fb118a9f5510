#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include "common/protocol/snapshot.h"
#include "server/checkpoint/checkpoint_store.h"

namespace gradsum {

// All of a checkpoint but its tables, as a snapshot. Untrained tensor i is left out if its hash is
// known_hashes[i] and not 0. A parameter that was just unfrozen keeps its own type, and has no
// optimizer entries. The files stay open, so the result outlives `stored` and any pruning.
absl::StatusOr<std::unique_ptr<SnapshotSource>> OpenStoredSnapshot(
    const StoredCheckpoint& stored, absl::Span<const uint64_t> known_hashes);

}  // namespace gradsum
