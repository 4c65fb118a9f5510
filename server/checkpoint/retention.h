#pragma once

#include <cstdint>
#include <filesystem>

#include "gradsum/v1/checkpoint.pb.h"

// Which checkpoints in `root` stay. `latest` is whole and durable, so a failure here loses nothing
// and is only a warning.

namespace gradsum {

// Points the link `best` at the best step. If that step has no checkpoint, the link stays as it is,
// unless it leads nowhere.
void LinkBest(const std::filesystem::path& root, const v1::Position& latest);

// Keeps the last `keep` checkpoints up to `latest`. Also keeps the best step, the target of `best`,
// later steps, and links that the user made to checkpoints elsewhere.
void Prune(const std::filesystem::path& root, const v1::Position& latest, int64_t keep);

}  // namespace gradsum
