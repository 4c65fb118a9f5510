#include "common/config/setting_builder.h"

#include <set>

#include <absl/strings/str_cat.h>

#include "common/config/scalar.h"

namespace gradsum {
namespace {

using Kind = Setting::Kind;

constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxKeyBytes = 256;
// Room for about 100,000 values.
constexpr size_t kMaxTreeBytes = size_t{24} * 1024 * 1024;

// Adds the entries that `map` lacks, from the map or list of maps after `<<`.
void Merge(Setting source, Setting& map, std::set<std::string>& keys) {
  if (source.kind == Kind::kList) {
    for (Setting& item : source.children) Merge(std::move(item), map, keys);
    return;
  }
  if (source.kind != Kind::kMap) RefuseAt(source.origin, "`<<` takes a map or a list of maps");
  for (Setting& entry : source.children) {
    if (keys.insert(entry.key).second) map.children.push_back(std::move(entry));
  }
}

// {lr: 0,001} is valid YAML for lr: 0 and a key "001" with no value.
void RefuseSplitNumber(const Setting& previous, const Setting& entry) {
  if (entry.kind == Kind::kNull && IntegerDigits(previous.text) && ParseNumber(entry.key)) {
    RefuseAt(entry.origin, absl::StrCat("write ", Excerpt(previous.text + "," + entry.key),
                                        " without commas (as in 0.001 or 10000)"));
  }
}

// Turns children that alternate keys and values into the map's entries.
void PairUp(Setting& map) {
  std::vector<Setting> items = std::exchange(map.children, {});
  Setting merged{.kind = Kind::kList};
  std::set<std::string> keys;
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    const Setting& key = items[i];
    Setting& value = items[i + 1];
    if (key.kind != Kind::kScalar || key.text.size() > kMaxKeyBytes) {
      RefuseAt(key.origin, "a key must be a name, as in `seed: 1`");
    }
    value.key = key.text;
    value.origin = key.origin;
    if (key.text == "<<" && !key.quoted) {
      merged.children.push_back(std::move(value));
      continue;
    }
    if (!map.children.empty()) RefuseSplitNumber(map.children.back(), value);
    if (!keys.insert(key.text).second) {
      RefuseAt(key.origin, absl::StrCat("duplicate key ", Excerpt(key.text), "; it is also set at ",
                                        map.Child(key.text)->origin));
    }
    map.children.push_back(std::move(value));
  }
  Merge(std::move(merged), map, keys);
}

}  // namespace

void SettingBuilder::OnDocumentStart(const YAML::Mark& mark) {
  if (has_document_) {
    RefuseAt(origin_of_(mark.line), "a second YAML document starts here; a job is one document");
  }
}

void SettingBuilder::OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) {
  Add(Start(Kind::kNull, mark, "?"), anchor);
}

void SettingBuilder::OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) {
  last_line_ = mark.line;
  const auto target = anchored_.find(anchor);
  if (target == anchored_.end()) RefuseAt(origin_of_(mark.line), "an alias can't contain itself");
  Charge(target->second, open_.size());
  Add(target->second, YAML::NullAnchor);
}

void SettingBuilder::OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                              const std::string& value) {
  Setting scalar = Start(Kind::kScalar, mark, tag);
  // An escape can make what the file's own bytes don't hold.
  if (!IsUtf8(value) || value.find('\0') != std::string::npos) {
    RefuseAt(scalar.origin, "an escape here doesn't make UTF-8 text; use single quotes");
  }
  scalar.text = value;
  scalar.quoted = tag == "!" || tag == "tag:yaml.org,2002:str";
  Add(std::move(scalar), anchor);
}

void SettingBuilder::OnSequenceStart(const YAML::Mark& mark, const std::string& tag,
                                     YAML::anchor_t anchor, YAML::EmitterStyle::value /*style*/) {
  open_.push_back({Start(Kind::kList, mark, tag), anchor});
}

void SettingBuilder::OnMapStart(const YAML::Mark& mark, const std::string& tag,
                                YAML::anchor_t anchor, YAML::EmitterStyle::value /*style*/) {
  open_.push_back({Start(Kind::kMap, mark, tag), anchor});
}

Setting SettingBuilder::Start(Kind kind, const YAML::Mark& mark, const std::string& tag) {
  last_line_ = mark.line;
  Setting setting{.kind = kind, .origin = origin_of_(mark.line)};
  // Ignoring a tag such as !include or !env would silently change the value.
  if (tag.size() > 1 && !tag.starts_with("tag:yaml.org,2002:")) {
    RefuseAt(setting.origin,
             absl::StrCat("unknown YAML tag ", Excerpt(tag), "; put it in quotes if it is text"));
  }
  Charge(setting, open_.size());
  return setting;
}

void SettingBuilder::Close() {
  Open closed = std::move(open_.back());
  open_.pop_back();
  if (closed.setting.kind == Kind::kMap) PairUp(closed.setting);
  Add(std::move(closed.setting), closed.anchor);
}

void SettingBuilder::Add(Setting setting, YAML::anchor_t anchor) {
  if (anchor != YAML::NullAnchor) {
    Charge(setting, open_.size());
    anchored_[anchor] = setting;
  }
  if (open_.empty()) {
    root_ = std::move(setting);
  } else {
    open_.back().setting.children.push_back(std::move(setting));
  }
}

void SettingBuilder::Charge(const Setting& setting, size_t depth) {
  if (depth > kMaxDepth) {
    RefuseAt(origin_of_(last_line_), absl::StrCat("nested more than ", kMaxDepth, " levels deep"));
  }
  bytes_ += sizeof(Setting) + setting.text.size() + setting.key.size() + setting.origin.size();
  if (bytes_ > kMaxTreeBytes) {
    RefuseAt(origin_of_(last_line_),
             "too many values, with aliases expanded; keep data in a file of its own");
  }
  for (const Setting& child : setting.children) Charge(child, depth + 1);
}

}  // namespace gradsum
