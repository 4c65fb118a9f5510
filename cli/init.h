#pragma once

#include <filesystem>

#include <absl/status/status.h>

namespace gradsum {

// Writes the files of cli/starter into `folder`, or none if one is there already.
absl::Status WriteStarter(const std::filesystem::path& folder);

}  // namespace gradsum
