#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "server/checkpoint/checkpoint_store.h"
#include "server/checkpoint/manifest.h"

namespace gradsum {

// Reads the untrained tensors of the checkpoint in `folder`, and works out their hashes. Tensors
// that `frozen` has in memory are reused. Afterwards `frozen` stands for this checkpoint's file.
absl::StatusOr<StoredCheckpoint> ReadUntrained(const std::filesystem::path& folder,
                                               Manifest manifest, FrozenFile& frozen);

}  // namespace gradsum
