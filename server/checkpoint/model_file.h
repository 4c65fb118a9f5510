#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include <absl/status/status.h>

#include "common/layout/layout.h"
#include "common/rpc/shard_link.h"
#include "server/checkpoint/checkpoint_store.h"

namespace gradsum {

// Gives the sink every chunk and block of the weights, in any order.
using WeightSource = std::function<absl::Status(const Layout&, ChunkSink&)>;

// Writes the model's state_dict as safetensors, in its own dtypes, holding one chunk at a time.
// kAborted if a trained weight is not finite.
//
// A `snapshot` has been read up to its first parameter, by UntrainedCache. It gives the parameters,
// and is read no further. `weights` then gives only the tables' blocks.
absl::Status WriteModelFile(const std::filesystem::path& path, const v1::Partition& partition,
                            const WeightSource& weights, const UntrainedBytes& untrained,
                            int64_t steps, SnapshotSource* snapshot = nullptr);

// The same, from a checkpoint.
absl::Status WriteModelFile(const std::filesystem::path& path, const StoredCheckpoint& stored);

}  // namespace gradsum
