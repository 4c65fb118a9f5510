#include "common/config/json_values.h"

#include <algorithm>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "common/config/scalar.h"

namespace gradsum {
namespace {

using Json = nlohmann::json;
using Kind = Setting::Kind;

Json ScalarToJson(const Setting& scalar) {
  if (scalar.quoted) return scalar.text;
  if (const std::optional<bool> flag = ParseBool(scalar.text)) return *flag;
  if (const std::optional<std::string> digits = IntegerDigits(scalar.text)) {
    if (int64_t value = 0; absl::SimpleAtoi(*digits, &value)) return value;
    if (uint64_t value = 0; absl::SimpleAtoi(*digits, &value)) return value;
    scalar.MustBe("a number that fits in 64 bits, or text in quotes");
  }
  if (ParseNumber(scalar.text)) return scalar.Real(Range::kAny);
  return scalar.text;
}

}  // namespace

Json ToJson(const Setting& setting) {
  if (setting.kind == Kind::kNull) return nullptr;
  if (setting.kind == Kind::kScalar) return ScalarToJson(setting);
  Json json = setting.kind == Kind::kList ? Json::array() : Json::object();
  for (const Setting& child : setting.children) {
    if (json.is_array()) {
      json.push_back(ToJson(child));
    } else {
      json[child.key] = ToJson(child);
    }
  }
  return json;
}

std::string FormatKey(const std::string& key) {
  const bool is_name = absl::ascii_isalpha(key[0]) && std::ranges::all_of(key, [](char c) {
                         return absl::ascii_isalnum(c) || c == '_';
                       });
  const bool is_keyword = ParseBool(key).has_value() || absl::AsciiStrToLower(key) == "null";
  return is_name && !is_keyword ? key : FormatString(key);
}

std::string FormatValue(const Json& value) {
  if (value.is_number_float()) return FormatNumber(value.get<double>());
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (const auto& item : value.items()) {
    const std::string key = value.is_object() ? FormatKey(item.key()) + ": " : "";
    items.push_back(key + FormatValue(item.value()));
  }
  const std::string joined = absl::StrJoin(items, ", ");
  return value.is_object() ? "{" + joined + "}" : "[" + joined + "]";
}

}  // namespace gradsum
