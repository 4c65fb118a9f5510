#pragma once

#include <string>
#include <vector>

namespace gradsum {

// "a, b, c, d, e and 12 more"
inline std::string ListNames(const std::vector<std::string>& names, size_t most = 5) {
  std::string list;
  for (size_t i = 0; i < names.size() && i < most; ++i) list += (i == 0 ? "" : ", ") + names[i];
  if (names.size() > most) list += " and " + std::to_string(names.size() - most) + " more";
  return list;
}

}  // namespace gradsum
