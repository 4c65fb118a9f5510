#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <system_error>

#include <absl/status/statusor.h>

#include "common/base/status.h"
#include "common/config/home.h"

namespace gradsum {

// The absolute path of the folder that --root names, or `otherwise` if the flag wasn't given.
inline absl::StatusOr<std::string> RootFolder(const std::optional<std::string>& flag,
                                              const std::string& otherwise) {
  if (!flag) return otherwise;
  std::error_code ignored;
  const auto root = std::filesystem::canonical(ExpandHome(*flag), ignored);
  if (!std::filesystem::is_directory(root, ignored)) {
    return BadInput("--root ", *flag, " is not a folder");
  }
  return root.string();
}

}  // namespace gradsum
