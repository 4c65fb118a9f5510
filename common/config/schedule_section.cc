#include <algorithm>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/config/scalar.h"
#include "common/config/sections.h"

namespace gradsum {
namespace {

struct Decay {
  std::string name;
  v1::Decay id;
  std::vector<std::string> keys;

  bool Takes(const std::string& key) const { return std::ranges::count(keys, key) > 0; }
};

// The first decay is the default.
const std::vector<Decay>& Decays() {
  static const auto& decays =
      *new std::vector<Decay>{{"constant", v1::DECAY_CONSTANT, {"warmup_steps"}},
                              {"linear", v1::DECAY_LINEAR, {"warmup_steps", "end_factor"}},
                              {"cosine", v1::DECAY_COSINE, {"warmup_steps", "end_factor"}},
                              {"step", v1::DECAY_STEP, {"warmup_steps", "step_size", "gamma"}},
                              {"poly", v1::DECAY_POLY, {"warmup_steps", "end_factor", "power"}}};
  return decays;
}

const Decay& ReadDecay(const Setting& section) {
  const Setting* name = section.Find("name");
  if (name == nullptr) return Decays().front();
  std::vector<std::string> names;
  for (const Decay& decay : Decays()) names.push_back(decay.name);
  return Decays()[name->Choice(names)];
}

}  // namespace

v1::Schedule ReadSchedule(const Setting& section) {
  if (section.kind != Setting::Kind::kMap) section.MustBe("a name or a map");
  section.Allow({"name", "warmup_steps", "end_factor", "power", "step_size", "gamma"});
  const Decay& decay = ReadDecay(section);
  for (const Setting& entry : section.children) {
    if (entry.key == "name" || entry.kind == Setting::Kind::kNull || decay.Takes(entry.key)) {
      continue;
    }
    entry.Refuse(absl::StrCat("is not a setting of the ", decay.name, " schedule, which takes ",
                              absl::StrJoin(decay.keys, ", ")));
  }

  v1::Schedule schedule;
  schedule.set_decay(decay.id);
  if (const Setting* warmup = section.Find("warmup_steps")) {
    schedule.set_warmup_steps(warmup->Whole(0));
  }
  schedule.set_end_factor(section.RealOr("end_factor", Range::kZeroToOne, 0));
  if (decay.id == v1::DECAY_POLY) {
    schedule.set_power(section.RealOr("power", Range::kNonNegative, 1));
  }
  if (decay.id == v1::DECAY_STEP) {
    schedule.set_step_size(section.Require("step_size", "1000").Whole(1));
    schedule.set_gamma(section.RealOr("gamma", Range::kNonNegative, 0.1));
  }
  return schedule;
}

std::string ScheduleToYaml(const v1::Schedule& schedule) {
  const auto decay = std::ranges::find(Decays(), schedule.decay(), &Decay::id);
  if (decay == Decays().end()) return "\n";
  std::string yaml = absl::StrCat("\n  name: ", decay->name, "\n");
  const auto add = [&](const std::string& key, const absl::AlphaNum& value) {
    if (decay->Takes(key)) absl::StrAppend(&yaml, "  ", key, ": ", value, "\n");
  };
  add("warmup_steps", schedule.warmup_steps());
  add("end_factor", FormatNumber(schedule.end_factor()));
  add("power", FormatNumber(schedule.power()));
  add("step_size", schedule.step_size());
  add("gamma", FormatNumber(schedule.gamma()));
  return yaml;
}

}  // namespace gradsum
