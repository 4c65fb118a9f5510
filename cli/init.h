#pragma once

#include <filesystem>

#include <absl/status/status.h>

namespace gradsum {

// Writes the files of cli/starter into `folder`. Writes nothing if any of them exists already.
absl::Status WriteStarter(const std::filesystem::path& folder);

}  // namespace gradsum
