#include "common/config/init_section.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/config/scalar.h"

namespace gradsum {

void ReadInit(const Setting& section, v1::Job& job) {
  if (section.kind != Setting::Kind::kMap) return job.set_init(section.Text());
  section.Allow({"path", "key", "prefix", "skip"});
  job.set_init(section.Require("path", "weights.safetensors").Text());
  v1::InitOptions options;
  if (const Setting* key = section.Find("key")) options.set_key(key->Text());
  if (const Setting* prefix = section.Find("prefix")) options.set_prefix(prefix->Text());
  if (const Setting* skip = section.Find("skip")) {
    if (skip->kind != Setting::Kind::kList) options.add_skip(skip->Text());
    for (const Setting& glob : skip->children) options.add_skip(glob.Text());
  }
  if (options.ByteSizeLong() > 0) *job.mutable_init_options() = std::move(options);
}

std::string InitToYaml(const std::string& path, const v1::InitOptions& options) {
  if (options.ByteSizeLong() == 0) return path.empty() ? "null" : FormatString(path);
  std::string yaml = absl::StrCat("{path: ", FormatString(path));
  if (!options.key().empty()) absl::StrAppend(&yaml, ", key: ", FormatString(options.key()));
  if (!options.prefix().empty()) {
    absl::StrAppend(&yaml, ", prefix: ", FormatString(options.prefix()));
  }
  if (!options.skip().empty()) {
    const auto quote = [](std::string* out, const std::string& glob) {
      *out += FormatString(glob);
    };
    absl::StrAppend(&yaml, ", skip: [", absl::StrJoin(options.skip(), ", ", quote), "]");
  }
  return yaml + "}";
}

}  // namespace gradsum
