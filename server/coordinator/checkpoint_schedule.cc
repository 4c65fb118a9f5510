#include "server/coordinator/checkpoint_schedule.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "common/config/best_value.h"

namespace gradsum {

CheckpointSchedule::CheckpointSchedule(v1::Checkpointing rules, const v1::Position& resumed)
    : rules_(std::move(rules)), begun_(resumed), saved_(resumed) {
  // What was best by another rule says nothing.
  if (resumed.best().rule().SerializeAsString() != rules_.best().SerializeAsString()) {
    saved_.clear_best();
  }
  best_ = saved_.best();
}

void CheckpointSchedule::StartTimer(absl::Duration now) {
  if (rules_.every_minutes() > 0) next_time_ = now + absl::Minutes(rules_.every_minutes());
}

absl::Status CheckpointSchedule::NoteEvaluation(const Record& record) {
  const v1::BestRule& rule = rules_.best();
  if (!rules_.enabled() || rule.key().empty()) return absl::OkStatus();
  GRADSUM_ASSIGN_OR_RETURN(const double value,
                           BestValue(rule, record.loss, record.losses, record.metrics));
  const bool better = rule.maximize() ? value > best_.value() : value < best_.value();
  if (std::isfinite(value) && (best_.step() == 0 || better)) {
    *best_.mutable_rule() = rule;
    best_.set_value(value);
    best_.set_step(record.step);
  }
  return absl::OkStatus();
}

bool CheckpointSchedule::IsDue(const v1::Position& position, absl::Duration now,
                               Activity activity) const {
  const int64_t steps = position.steps();
  if (demanded_) return true;
  if (!rules_.enabled()) return false;
  if (steps == begun_.steps() && position.evaluation_due() == begun_.evaluation_due()) {
    return failed_ && (now >= next_time_ || (activity == Activity::kEnding && !begun_at_end_));
  }
  if (activity != Activity::kTraining) return true;
  if (position.skips_in_a_row() > 0 && best_.step() != steps) return false;
  if (now >= next_time_) return true;
  // The evaluation comes first, since it may make this one the best.
  if (position.evaluation_due()) return false;
  // A round of local steps may go past a multiple.
  const int64_t every = rules_.every_steps();
  return best_.step() == steps ||
         (every > 0 && (steps % every == 0 || steps / every > begun_.steps() / every));
}

int64_t CheckpointSchedule::ToKeep(const v1::Position& position) const {
  if (position.skips_in_a_row() > 0) return 0;
  return std::max<int64_t>(rules_.keep(), 2);
}

void CheckpointSchedule::ForgetBest() {
  saved_.clear_best();
  best_.Clear();
}

void CheckpointSchedule::Begin(const v1::Position& position, Activity activity) {
  begun_at_end_ = activity == Activity::kEnding;
  failed_ = demanded_ = false;
  begun_ = position;
  next_time_ = absl::InfiniteDuration();
}

void CheckpointSchedule::End(bool written, absl::Duration now) {
  failed_ = !written;
  if (written) {
    saved_ = begun_;
    pruning_owed_ = rules_.enabled() && ToKeep(saved_) != rules_.keep();
  } else if (best_.step() == begun_.steps()) {
    best_ = saved_.best();
  }
  StartTimer(now);
}

}  // namespace gradsum
