#include "worker/agent/local_round.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/shares.h"
#include "common/protocol/state_changes.h"
#include "common/protocol/tally.h"

namespace gradsum {
namespace {

void Scale(v1::StateChange& change, double factor) {
  for (double& value : *change.mutable_weighted_change()) value *= factor;
}

// Adds a step's changes to the model's state to those of the round's earlier steps. A change of a
// running statistic comes weighted by its samples, and is stored here without that weight.
void AddLaterChanges(StateChanges& ahead, const v1::Report& step) {
  for (v1::StateChange change : step.changes()) {
    if (change.differs() && change.may_differ()) continue;
    Scale(change, 1 / static_cast<double>(step.samples()));
    const auto earlier = std::find_if(ahead.begin(), ahead.end(), [&](const auto& other) {
      return TargetOf(other) == TargetOf(change);
    });
    if (earlier == ahead.end()) {
      ahead.Add(std::move(change));
      continue;
    }
    for (int i = 0; i < change.weighted_change_size(); ++i) {
      change.set_weighted_change(i, change.weighted_change(i) + earlier->weighted_change(i));
    }
    *earlier = std::move(change);
  }
}

}  // namespace

v1::DeviceOrder LocalRound::Begin(const v1::Assignment& assignment) {
  v1::DeviceOrder order;
  order.mutable_begin_round()->set_is_first(last_round_ == 0);
  order.mutable_begin_round()->set_last_round_counted(last_round_ == assignment.last_counted());
  last_round_ = assignment.attempt();
  report_.Clear();
  report_.set_attempt(assignment.attempt());
  work_.Clear();
  step_.reset();
  has_ended_ = false;
  return order;
}

v1::DeviceOrder LocalRound::NextOrder(const v1::Assignment& assignment) {
  v1::DeviceOrder order;
  if (step_) {
    order.mutable_local_update()->set_used(step_->used());
    order.mutable_local_update()->set_lr_factor(step_->lr_factor());
    order.mutable_local_update()->set_loss_is_finite(std::isfinite(TotalLoss(*step_)));
    update_began_ = io_.Now();
    return order;
  }
  while (report_.local_steps_size() < assignment.local_steps_size()) {
    const v1::LocalStep& step = assignment.local_steps(report_.local_steps_size());
    // Devices without samples come last.
    if (SizeOf(step.devices(0).range()) == 0) {
      AddStep({});
      continue;
    }
    v1::Assignment& inner = *work_.mutable_assignment();
    inner.set_attempt(++last_attempt_);
    inner.set_step(assignment.step() + report_.local_steps_size());
    inner.set_shares(1);
    inner.set_keeps_gradient(true);
    *inner.mutable_progress() = assignment.progress();
    *inner.mutable_devices() = step.devices();
    inner.set_lr_factor(step.lr_factor());
    inner.set_loss_scale(job_.precision() == v1::PRECISION_FP16 ? loss_scale_.value() : 1);
    *order.mutable_work() = work_;
    if (report_.local_steps().empty()) {
      *order.mutable_work()->mutable_assignment()->mutable_bookmarks() = assignment.bookmarks();
    }
    return order;
  }
  has_ended_ = true;
  order.mutable_end_round()->set_part(assignment.part_of_round());
  return order;
}

absl::Status LocalRound::OnReport(v1::Report report) {
  if (!step_) {
    step_ = std::move(report);
    return absl::OkStatus();
  }
  v1::Report step = *std::move(step_);
  step_.reset();
  const double norm = report.grad_norm();
  const bool scales = job_.precision() == v1::PRECISION_FP16;
  const bool loss_is_finite = std::isfinite(TotalLoss(step));
  // After an overflow, the same step is taken again with a lower scale.
  if (scales && loss_is_finite && !std::isfinite(norm) && loss_scale_.Shrink()) {
    return absl::OkStatus();
  }
  step.set_grad_norm(norm);
  if (scales) step.set_loss_scale(work_.assignment().loss_scale());
  if (loss_is_finite && std::isfinite(norm)) {
    GRADSUM_RETURN_IF_ERROR(CheckSharesAgree(step.changes(), schema_));
    if (scales) loss_scale_.NoteGoodStep();
    AddLaterChanges(*work_.mutable_changes_ahead(), step);
    const double seconds = io_.EndSpan("local update", update_began_);
    for (v1::DeviceSeconds& own : *step.mutable_seconds()) own.set_compute(own.compute() + seconds);
  }
  AddStep(std::move(step));
  return absl::OkStatus();
}

// What the coordinator needs only once moves to the round's report.
void LocalRound::AddStep(v1::Report step) {
  report_.set_samples(report_.samples() + step.samples());
  if (step.ran_uncompiled()) report_.set_ran_uncompiled(true);
  if (!step.stream().bookmarks().empty()) {
    *report_.mutable_stream()->mutable_bookmarks() = step.stream().bookmarks();
    step.mutable_stream()->clear_bookmarks();
  }
  step.clear_batch_losses();
  step.clear_changes();
  step.clear_outline();
  step.clear_used();
  *report_.add_local_steps() = std::move(step);
}

v1::Report LocalRound::TakeReport() {
  *report_.mutable_changes() = work_.changes_ahead();
  for (auto& change : *report_.mutable_changes()) {
    Scale(change, static_cast<double>(report_.samples()));
  }
  return std::exchange(report_, {});
}

}  // namespace gradsum
