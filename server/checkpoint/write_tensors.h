#pragma once

#include <filesystem>

#include <absl/status/status.h>

#include "server/checkpoint/checkpoint_store.h"

namespace gradsum {

// Writes and syncs both tensor files in `folder`, holding one chunk at a time. `kept` has the bytes
// of schema.kept, and those that `frozen` holds are left out. The files' bytes don't depend on the
// partition. kAborted if a trained weight is not finite.
absl::Status WriteTensors(const std::filesystem::path& folder, const v1::Schema& schema,
                          const KeptBytes& kept, const FrozenFile& frozen,
                          const ShardedState& sharded, const CheckpointStore::ChunkSource& source);

}  // namespace gradsum
