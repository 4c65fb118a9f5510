#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <yaml-cpp/emitterstyle.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/mark.h>

#include "common/config/setting.h"

namespace gradsum {

// Builds a Setting from the YAML parser's events, with aliases and `<<` merges expanded. Unlike
// YAML::Load, it refuses duplicate keys and stops as soon as the tree is too large or too deep.
class SettingBuilder : public YAML::EventHandler {
 public:
  // `origin_of` names a line, counted from 0.
  explicit SettingBuilder(std::function<std::string(int)> origin_of)
      : origin_of_(std::move(origin_of)) {}

  Setting TakeRoot() { return std::move(root_); }

  // Where the last value that the parser understood starts.
  int last_line() const { return last_line_; }

  void OnDocumentStart(const YAML::Mark& mark) override;
  void OnDocumentEnd() override { has_document_ = true; }
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override;
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override;
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override;
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value style) override;
  void OnSequenceEnd() override { Close(); }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value style) override;
  void OnMapEnd() override { Close(); }

 private:
  // A list or map whose end is still to come. A map's children alternate keys and values.
  struct Open {
    Setting setting;
    YAML::anchor_t anchor;
  };

  Setting Start(Setting::Kind kind, const YAML::Mark& mark, const std::string& tag);
  void Close();
  void Add(Setting setting, YAML::anchor_t anchor);
  // Counts a new copy of `setting` against the limits.
  void Charge(const Setting& setting, size_t depth);

  std::function<std::string(int)> origin_of_;
  Setting root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Setting> anchored_;
  size_t bytes_ = 0;
  int last_line_ = 0;
  bool has_document_ = false;
};

}  // namespace gradsum
