#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "common/config/json_values.h"
#include "common/config/origins.h"
#include "common/config/sections.h"

namespace gradsum {

using Json = nlohmann::json;

void ReadArgs(const Setting& section, v1::Job& job) {
  if (section.kind != Setting::Kind::kMap) section.MustBe("a map such as {width: 64}");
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
