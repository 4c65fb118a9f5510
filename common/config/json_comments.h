#pragma once

#include <optional>
#include <string_view>

namespace gradsum {

// The line, from 0, of the first `//` or `/*` comment in JSON. The search ends at the first thing
// that only YAML allows, because an unquoted URL or glob may hold those characters.
std::optional<int> FindJsonComment(std::string_view text);

}  // namespace gradsum
