#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

namespace gradsum {

// The file of weights that `path` stands for: a run's folder, a checkpoint's folder, or such a file
// itself. Refuses a run that has trained on since it wrote its model, and a checkpoint whose model
// doesn't match its manifest.
absl::StatusOr<std::filesystem::path> FindStoredWeights(const std::filesystem::path& path);

}  // namespace gradsum
