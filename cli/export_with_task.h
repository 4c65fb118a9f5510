#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include <absl/status/status.h>

#include "worker/task/registry.h"

namespace gradsum {

struct ExportOptions {
  // The folder of a run or of a checkpoint. Without the task, it may be any file of weights.
  std::filesystem::path run;
  std::filesystem::path destination;
  // If not empty, the file holds {key: state_dict}.
  std::string key;
  // Goes before every name.
  std::string prefix;
  // Replaces files that exist.
  bool force = false;
  std::optional<std::string> root;
};

// Builds the run's task on the CPU, restores the model and the task's state, and calls its save.
absl::Status ExportWithTask(const ExportOptions& options, const TaskRegistry& tasks);

}  // namespace gradsum
