#include <optional>

#include <absl/strings/str_cat.h>

#include "common/config/scalar.h"
#include "common/config/sections.h"

namespace gradsum {
namespace {

constexpr double kDefaultMinutes = 10;
constexpr int kDefaultKeep = 3;

}  // namespace

v1::BestRule ReadBestRule(const Setting& section, std::vector<std::string> other_keys) {
  if (section.kind != Setting::Kind::kMap) {
    section.MustBe("a map such as {max: accuracy} or {min: loss}");
  }
  other_keys.insert(other_keys.begin(), {"max", "min"});
  section.Allow(other_keys);
  const Setting* max = section.Find("max");
  const Setting* min = section.Find("min");
  if ((max == nullptr) == (min == nullptr)) {
    section.Refuse("needs either max or min, as in {max: accuracy} or {min: loss}");
  }
  v1::BestRule rule;
  rule.set_maximize(max != nullptr);
  rule.set_key((max != nullptr ? max : min)->Text());
  return rule;
}

std::string FormatBestRule(const v1::BestRule& rule) {
  return absl::StrCat(rule.maximize() ? "max: " : "min: ", FormatString(rule.key()));
}

v1::Checkpointing ReadCheckpointing(const Setting& section) {
  v1::Checkpointing settings;
  if (section.kind == Setting::Kind::kMap) {
    section.Allow({"every_steps", "every_minutes", "keep", "best"});
  } else {
    const std::optional<bool> enabled = ParseBool(section.text);
    if (!enabled) section.MustBe("false, or a map such as {every_steps: 500}");
    if (!*enabled) return settings;
  }
  settings.set_enabled(true);
  if (const Setting* steps = section.Find("every_steps")) settings.set_every_steps(steps->Whole(0));
  settings.set_every_minutes(section.RealOr("every_minutes", Range::kNonNegative, kDefaultMinutes));
  settings.set_keep(kDefaultKeep);
  if (const Setting* keep = section.Find("keep")) settings.set_keep(keep->Whole(1));
  if (const Setting* best = section.Find("best")) *settings.mutable_best() = ReadBestRule(*best);
  return settings;
}

std::string CheckpointingToYaml(const v1::Checkpointing& settings) {
  if (!settings.enabled()) return " false\n";
  return absl::StrCat(
      "\n  every_steps: ", settings.every_steps(),
      "\n  every_minutes: ", FormatNumber(settings.every_minutes()), "\n  keep: ", settings.keep(),
      "\n  best: ", settings.has_best() ? "{" + FormatBestRule(settings.best()) + "}" : "null",
      "\n");
}

}  // namespace gradsum
