#pragma once

#include <cerrno>
#include <filesystem>
#include <system_error>

#include <absl/strings/str_cat.h>

#include "common/base/input_error.h"

namespace gradsum {

// Throws the InputError "PATH: CAUSE".
template <typename... Pieces>
[[noreturn]] void Refuse(const std::filesystem::path& path, const Pieces&... cause) {
  throw InputError(absl::StrCat(path.string(), ": ", cause...));
}

[[noreturn]] inline void RefuseWithErrno(const std::filesystem::path& path) {
  Refuse(path, "cannot read: ", std::generic_category().message(errno));
}

}  // namespace gradsum
