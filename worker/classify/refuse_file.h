#pragma once

#include <filesystem>

#include <absl/strings/str_cat.h>

#include "common/base/input_error.h"

namespace gradsum {

// Throws the InputError "PATH: CAUSE".
template <typename... Pieces>
[[noreturn]] void Refuse(const std::filesystem::path& path, const Pieces&... cause) {
  throw InputError(absl::StrCat(path.string(), ": ", cause...));
}

}  // namespace gradsum
