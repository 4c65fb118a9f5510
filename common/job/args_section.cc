#include "common/job/args_section.h"

#include <algorithm>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "common/job/origins.h"
#include "common/job/scalar.h"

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

// Quoted unless it is a name that YAML reads as text.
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

}  // namespace

void ReadArgs(const Setting& section, v1::Job& job) {
  if (section.kind != Kind::kMap) section.MustBe("a map such as {width: 64}");
  const Json args = ToJson(section);
  job.set_args_json(args.dump());
  auto& origins = *job.mutable_origins();
  origins["args"] = section.origin;
  for (const Setting& arg : section.children) {
    origins[ArgOriginKey(arg.key)] = arg.origin;
    const Json& value = args.at(arg.key);
    if (value.is_number() || value.is_boolean()) origins[ArgSpellingKey(arg.key)] = arg.text;
  }
}

std::string ArgsToYaml(const v1::Job& job) {
  const Json args = Json::parse(job.args_json(), nullptr, /*allow_exceptions=*/false);
  if (!args.is_object() || args.empty()) return " {}\n";
  std::string yaml = "\n";
  for (const auto& arg : args.items()) {
    const auto spelling = job.origins().find(ArgSpellingKey(arg.key()));
    absl::StrAppend(&yaml, "  ", FormatKey(arg.key()), ": ",
                    spelling != job.origins().end() ? spelling->second : FormatValue(arg.value()),
                    "\n");
  }
  return yaml;
}

}  // namespace gradsum
