#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

namespace gradsum {

// The file of weights or the index of shards that `path` stands for: the folder of a run, of a
// checkpoint or of a model from the hub, or such a file itself. Refuses a run that has trained on
// since it wrote its model, and a checkpoint whose model doesn't match its manifest.
absl::StatusOr<std::filesystem::path> FindStoredWeights(const std::filesystem::path& path);

}  // namespace gradsum
