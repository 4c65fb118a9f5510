#pragma once

#include <filesystem>

namespace gradsum {

// Replaces a leading "~" folder with $HOME, if that is set.
std::filesystem::path ExpandHome(const std::filesystem::path& path);

}  // namespace gradsum
