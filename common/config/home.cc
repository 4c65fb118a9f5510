#include "common/config/home.h"

#include <cstdlib>

namespace gradsum {

std::filesystem::path ExpandHome(const std::filesystem::path& path) {
  const char* home = std::getenv("HOME");
  if (home == nullptr || path.empty() || *path.begin() != "~") return path;
  return home + path.string().substr(1);
}

}  // namespace gradsum
