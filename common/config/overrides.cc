#include "common/config/overrides.h"

#include <algorithm>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "common/config/scalar.h"
#include "common/config/yaml_reader.h"

namespace gradsum {
namespace {

using Kind = Setting::Kind;

constexpr size_t kMaxKeys = 16;

// `optimizer: adamw` stands for `optimizer: {name: adamw}`.
void ExpandBareNames(Setting& job) {
  for (const auto& [key, inner] :
       {std::pair("optimizer", "name"), std::pair("table_optimizer", "name"),
        std::pair("schedule", "name"), std::pair("consistency", "mode")}) {
    Setting* section = job.Child(key);
    if (section == nullptr || section->kind != Kind::kScalar) continue;
    Setting name = *section;
    name.key = inner;
    *section = {.kind = Kind::kMap, .key = key, .origin = name.origin, .children = {name}};
  }
}

// The child of `parent` at a key or index, added if it is missing.
Setting& Descend(Setting& parent, const std::string& key, const std::string& origin) {
  if (parent.kind == Kind::kNull) {
    parent.kind = key == "0" ? Kind::kList : Kind::kMap;
    parent.origin = origin;
  }
  if (parent.kind == Kind::kScalar) {
    RefuseAt(origin, absl::StrCat(parent.key, " is a single value, with no key ", Excerpt(key)));
  }
  if (parent.kind == Kind::kList) {
    size_t index = 0;
    if (!absl::SimpleAtoi(key, &index) || index > parent.children.size()) {
      RefuseAt(origin,
               absl::StrCat(parent.key, " is a list; expected an index from 0 to ",
                            parent.children.size(), " (which appends), not ", Excerpt(key)));
    }
    if (index < parent.children.size()) return parent.children[index];
  } else if (Setting* child = parent.Child(key)) {
    return *child;
  }
  return parent.children.emplace_back(Setting{.key = key, .origin = origin});
}

// The sibling key that can't be used together with `name`, or null.
const char* RivalOf(const std::string& name) {
  if (name == "steps") return "epochs";
  if (name == "epochs") return "steps";
  if (name == "checkpoint.best.max" || name == "early_stop.max") return "min";
  if (name == "checkpoint.best.min" || name == "early_stop.min") return "max";
  return nullptr;
}

void Apply(const std::string& text, Setting& job) {
  const std::string origin = "override " + Excerpt(Label(text));
  if (!IsUtf8(text)) RefuseAt(origin, "this is not UTF-8 text; write it as UTF-8");
  const size_t equals = text.find('=');
  const std::string name = text.substr(0, equals);
  const std::vector<std::string> keys = absl::StrSplit(name, '.');
  if (equals == std::string::npos || keys.size() > kMaxKeys || std::ranges::count(keys, "") > 0) {
    RefuseAt(origin, "expected key=value, as in optimizer.lr=3e-4");
  }
  const std::string yaml = text.substr(equals + 1);
  // Most likely a shell variable that is not set.
  if (absl::StripAsciiWhitespace(yaml).empty()) {
    RefuseAt(origin, "the value is missing; write null for the default");
  }
  Setting value = ReadYamlValue(yaml, origin);
  value.key = keys.back();
  value.origin = origin;

  // Overriding a checkpoint setting replaces `checkpoint: true` or `checkpoint: false`.
  if (Setting* checkpoint = job.Child("checkpoint");
      name.starts_with("checkpoint.") && checkpoint != nullptr && ParseBool(checkpoint->text)) {
    *checkpoint = {.key = "checkpoint"};
  }
  Setting* parent = &job;
  for (size_t i = 0; i + 1 < keys.size(); ++i) parent = &Descend(*parent, keys[i], origin);
  if (const char* rival = RivalOf(name); rival != nullptr && value.kind != Kind::kNull) {
    std::erase_if(parent->children, [&](const Setting& child) { return child.key == rival; });
  }
  Descend(*parent, keys.back(), origin) = std::move(value);
}

}  // namespace

void ApplyOverrides(const std::vector<std::string>& overrides, Setting& job) {
  ExpandBareNames(job);
  for (const std::string& text : overrides) {
    Apply(text, job);
    ExpandBareNames(job);
  }
}

}  // namespace gradsum
