#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "server/checkpoint/checkpoint_store.h"
#include "server/checkpoint/manifest.h"

namespace gradsum {

// Reads the kept tensors of the checkpoint in `folder`, and works out their hashes. Those that
// `frozen` has in memory are shared. It then stands for this checkpoint's file.
absl::StatusOr<StoredCheckpoint> ReadKept(const std::filesystem::path& folder, Manifest manifest,
                                          FrozenFile& frozen);

}  // namespace gradsum
