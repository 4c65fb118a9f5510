#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "server/checkpoint/checkpoint_store.h"

namespace gradsum {

// Reads the kept tensors of the checkpoint in `folder`, and works out their hashes.
absl::StatusOr<StoredCheckpoint> ReadKept(const std::filesystem::path& folder,
                                          v1::Checkpoint checkpoint);

}  // namespace gradsum
