#pragma once

#include <string>

#include <nlohmann/json_fwd.hpp>

#include "common/config/setting.h"

namespace gradsum {

// With each scalar as the type that it looks like. Throws InputError.
nlohmann::json ToJson(const Setting& setting);

// As YAML on one line. A key is quoted unless it is a name that YAML reads as text.
std::string FormatKey(const std::string& key);
std::string FormatValue(const nlohmann::json& value);

}  // namespace gradsum
