#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>

#include "common/config/scalar.h"
#include "common/config/sections.h"

namespace gradsum {
namespace {

using v1::Consistency;

// The defaults are DiLoCo's.
constexpr double kOuterLr = 0.7;
constexpr double kOuterMomentum = 0.9;
// A round's shares and results each travel in one message.
constexpr uint64_t kMaxLocalSteps = 10'000;
constexpr uint64_t kMaxStaleness = 1'000'000'000;

// In the order of Consistency::Mode, from 1.
std::vector<std::string> ModeNames() { return {"sync", "async", "local"}; }

void ReadAsync(const Setting& section, v1::Job& job) {
  const auto most =
      static_cast<int64_t>(section.Require("max_staleness", "8").Whole(0, kMaxStaleness));
  job.mutable_consistency()->set_max_staleness(most);
  if (job.wire() == v1::WIRE_INT8) {
    section.Refuse(
        "can't be async with wire: int8, which needs every worker to follow every step; use bf16");
  }
  if (job.deterministic() && most > 0) {
    section.Refuse(
        "can't be async with deterministic: true, as the order of steps is up to chance");
  }
}

void ReadLocal(const Setting& section, Consistency& local) {
  local.set_steps(static_cast<int64_t>(section.Require("steps", "50").Whole(1, kMaxLocalSteps)));
  const Setting outer = section.Section("outer");
  outer.Allow({"lr", "momentum"});
  local.set_outer_lr(outer.RealOr("lr", Range::kNonNegative, kOuterLr));
  local.set_outer_momentum(outer.RealOr("momentum", Range::kZeroToBelowOne, kOuterMomentum));
}

}  // namespace

void ReadConsistency(const Setting& section, v1::Job& job) {
  if (section.kind != Setting::Kind::kMap) section.MustBe("a mode or a map");
  section.Allow({"mode", "max_staleness", "steps", "outer"});
  const auto mode =
      static_cast<Consistency::Mode>(1 + section.Require("mode", "async").Choice(ModeNames()));
  for (const auto& [key, owner] :
       {std::pair("max_staleness", Consistency::MODE_ASYNC),
        std::pair("steps", Consistency::MODE_LOCAL), std::pair("outer", Consistency::MODE_LOCAL)}) {
    if (const Setting* found = section.Find(key); found != nullptr && owner != mode) {
      found->Refuse(absl::StrCat("is a setting of ", ModeNames()[owner - 1], ", not of ",
                                 ModeNames()[mode - 1]));
    }
  }
  job.mutable_consistency()->set_mode(mode);
  if (mode == Consistency::MODE_ASYNC) ReadAsync(section, job);
  if (mode == Consistency::MODE_LOCAL) ReadLocal(section, *job.mutable_consistency());
}

std::string ConsistencyToYaml(const Consistency& consistency) {
  std::string yaml = absl::StrCat("\n  mode: ", ModeNames().at(consistency.mode() - 1), "\n");
  if (consistency.mode() == Consistency::MODE_ASYNC) {
    absl::StrAppend(&yaml, "  max_staleness: ", consistency.max_staleness(), "\n");
  } else if (consistency.mode() == Consistency::MODE_LOCAL) {
    absl::StrAppend(&yaml, "  steps: ", consistency.steps(),
                    "\n  outer: {lr: ", FormatNumber(consistency.outer_lr()),
                    ", momentum: ", FormatNumber(consistency.outer_momentum()), "}\n");
  }
  return yaml;
}

}  // namespace gradsum
