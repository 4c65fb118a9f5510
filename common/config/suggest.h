#pragma once

#include <string>
#include <vector>

#include <absl/strings/string_view.h>

namespace gradsum {

// The end of an error about `word`: `did you mean "optimizer"?` if a choice is near it, and
// otherwise `expected one of: a, b, c`.
std::string Suggest(absl::string_view word, const std::vector<std::string>& choices);

}  // namespace gradsum
