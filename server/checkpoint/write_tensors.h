#pragma once

#include <filesystem>

#include <absl/status/status.h>

#include "server/checkpoint/checkpoint_store.h"

namespace gradsum {

// Writes and syncs both tensor files in `folder`, holding one chunk at a time. `kept` has the bytes
// of schema.kept. The files' bytes don't depend on the partition.
absl::Status WriteTensors(const std::filesystem::path& folder, const v1::Schema& schema,
                          const KeptBytes& kept, const ShardedState& sharded,
                          const CheckpointStore::ChunkSource& source);

}  // namespace gradsum
