#pragma once

#include <filesystem>
#include <string>

#include <absl/status/status.h>

namespace gradsum {

struct ExportOptions {
  // A run folder, or a file of weights.
  std::filesystem::path run;
  std::filesystem::path file;
  // If not empty, the file holds {key: state_dict}.
  std::string key;
  // Goes before every name.
  std::string prefix;
  // Replaces a file that exists.
  bool force = false;
};

// Writes a run's final weights as a file for torch.load(weights_only=True).
absl::Status Export(const ExportOptions& options);

}  // namespace gradsum
