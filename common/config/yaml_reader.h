#pragma once

#include <filesystem>
#include <string>

#include "common/config/setting.h"

// Both functions throw InputError.

namespace gradsum {

// The file's one document, which is not empty.
Setting ReadYamlFile(const std::filesystem::path& path);

// A value from the command line. All its parts have this origin.
Setting ReadYamlValue(const std::string& text, const std::string& origin);

// `bytes` as one line of UTF-8, with escapes for whatever isn't.
std::string Label(const std::string& bytes);

}  // namespace gradsum
