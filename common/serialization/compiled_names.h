#pragma once

#include <string>

#include <absl/strings/str_replace.h>

namespace gradsum {

// A tensor's name, or a glob on names, without the prefixes that torch.compile's wrappers add.
inline std::string WithoutCompiledPrefix(const std::string& name) {
  return absl::StrReplaceAll(name, {{"_orig_mod.", ""}});
}

}  // namespace gradsum
