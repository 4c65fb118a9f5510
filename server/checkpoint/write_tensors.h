#pragma once

#include <filesystem>

#include <absl/status/status.h>

#include "server/checkpoint/checkpoint_store.h"

namespace gradsum {

// Writes and syncs both tensor files in `folder`, holding one chunk at a time. `untrained` has the
// bytes of schema.untrained, and those that `frozen` holds are left out. The files' bytes don't
// depend on the partition. kAborted if a trained weight is not finite. See CheckpointStore::Write
// for `snapshot`.
absl::Status WriteTensors(const std::filesystem::path& folder, const v1::Schema& schema,
                          const UntrainedBytes& untrained, const FrozenFile& frozen,
                          const ShardedState& sharded, const CheckpointStore::ChunkSource& source,
                          SnapshotSource* snapshot);

}  // namespace gradsum
