#include "server/coordinator/early_stop.h"

#include <cmath>
#include <string>
#include <utility>

#include <absl/strings/str_cat.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/config/best_value.h"

namespace gradsum {
namespace {

bool IsFromAnotherRule(const v1::EarlyStopState& state, const v1::BestRule& rule) {
  const v1::BestRule& earlier = state.best().rule();
  return state.has_best() && (earlier.key() != rule.key() || earlier.maximize() != rule.maximize());
}

std::string WhyItStops(const v1::BestRule& rule, const v1::EarlyStopState& state) {
  const std::string evaluations = Counted(state.evaluations_since(), "evaluation");
  if (!state.has_best()) {
    return absl::StrCat(Printable(rule.key()), " has not been finite in ", evaluations);
  }
  return absl::StrCat(Printable(rule.key()), " has not improved in ", evaluations, " since it was ",
                      state.best().value(), " at step ", state.best().step());
}

}  // namespace

bool HasRunOutOfPatience(const v1::EarlyStop& settings, const v1::EarlyStopState& state) {
  return settings.patience() > 0 && !IsFromAnotherRule(state, settings.rule()) &&
         state.evaluations_since() >= settings.patience();
}

absl::Status ApplyEarlyStop(RunState& run, const Record& evaluation) {
  const v1::BestRule& rule = run.job.early_stop().rule();
  v1::EarlyStopState& state = run.early_stop;
  if (!run.job.has_early_stop() || IsFromAnotherRule(state, rule)) state.Clear();
  if (!run.job.has_early_stop()) return absl::OkStatus();

  GRADSUM_ASSIGN_OR_RETURN(
      const double value,
      EarlyStopValue(rule, evaluation.loss, evaluation.losses, evaluation.metrics));
  const bool better = rule.maximize() ? value > state.best().value() : value < state.best().value();
  if (std::isfinite(value) && (!state.has_best() || better)) {
    v1::Best& best = *state.mutable_best();
    *best.mutable_rule() = rule;
    best.set_value(value);
    best.set_step(evaluation.step);
    state.set_evaluations_since(0);
    return absl::OkStatus();
  }
  state.set_evaluations_since(state.evaluations_since() + 1);
  if (HasRunOutOfPatience(run.job.early_stop(), state) && !std::exchange(run.stopped, true)) {
    run.out.Say(absl::StrCat("early_stop ends the job after step ", evaluation.step, ": ",
                             WhyItStops(rule, state)));
  }
  return absl::OkStatus();
}

}  // namespace gradsum
