#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

namespace gradsum {

// The random text of the file `token` in `folder`. Makes both if need be, for this user alone, and
// refuses a folder that anyone else could have read or written.
absl::StatusOr<std::string> ReadOrMakeSecret(const std::filesystem::path& folder);

}  // namespace gradsum
