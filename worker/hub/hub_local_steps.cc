#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "common/step/clipping.h"
#include "common/step/state_changes.h"
#include "common/step/tally.h"
#include "common/tensor/guard.h"
#include "worker/hub/hub.h"

namespace gradsum {
namespace {

void Scale(v1::StateChange& change, double factor) {
  for (double& value : *change.mutable_weighted_change()) value *= factor;
}

// Adds what one more step did to the model's state, as if on one sample.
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

// Moves to the round's report what the coordinator needs only once.
void AddStep(v1::Report& round, v1::Report step) {
  round.set_samples(round.samples() + step.samples());
  if (step.ran_uncompiled()) round.set_ran_uncompiled(true);
  step.clear_changes();
  step.clear_outline();
  *round.add_local_steps() = std::move(step);
}

}  // namespace

// To the devices, each local step is an attempt of a job in which this worker is the only one.
absl::StatusOr<std::optional<v1::Report>> Hub::TrainLocally(const v1::Assignment& assignment,
                                                            Round::Traffic traffic) {
  GRADSUM_RETURN_IF_ERROR(
      Guard([&] { local_->BeginRound(assignment.attempt(), assignment.last_counted()); }));
  v1::Report round;
  v1::DeviceWork work;
  v1::Assignment& inner = *work.mutable_assignment();
  inner.set_step(assignment.step());
  inner.set_shares(1);
  for (const v1::LocalStep& step : assignment.local_steps()) {
    if (step.devices_size() != team_.size()) {
      return absl::OutOfRangeError("the server gave out shares for other devices than these");
    }
    *inner.mutable_devices() = step.devices();
    inner.set_lr_factor(step.lr_factor());
    GRADSUM_ASSIGN_OR_RETURN(
        std::optional<v1::Report> report,
        TakeLocalStep(assignment.attempt(), work, std::exchange(traffic.seconds, 0)));
    if (!report) return std::nullopt;
    AddStep(round, *std::move(report));
    inner.set_step(inner.step() + 1);
  }
  round.set_attempt(assignment.attempt());
  round.set_bytes_sent(traffic.bytes);
  *round.mutable_changes() = work.changes_ahead();
  for (auto& change : *round.mutable_changes()) Scale(change, static_cast<double>(round.samples()));

  std::vector<v1::BucketReady> buckets;
  GRADSUM_RETURN_IF_ERROR(Guard([&] { buckets = local_->EndRound(assignment.part_of_round()); }));
  // The update overwrites the only copy of the base.
  loaded_ = 0;
  PullUpdate(assignment.attempt());
  for (const v1::BucketReady& bucket : buckets) transfers_->Push(HeaderFor(assignment), bucket);
  return round;
}

absl::StatusOr<std::optional<v1::Report>> Hub::TakeLocalStep(uint64_t round_attempt,
                                                             v1::DeviceWork& work,
                                                             double waited_seconds) {
  v1::Assignment& inner = *work.mutable_assignment();
  if (BusyDevices(inner) == 0) return v1::Report();
  const bool scales = job_.precision() == v1::PRECISION_FP16;
  while (true) {
    inner.set_loss_scale(scales ? loss_scale_.value() : 1);
    GRADSUM_RETURN_IF_ERROR(PublishLocalWeights(work));
    inner.set_attempt(inner.base());
    Order(work);
    Round round(round_attempt, team_.size(), BusyDevices(inner), {waited_seconds, 0});
    GRADSUM_ASSIGN_OR_RETURN(std::optional<v1::Report> report, Collect(round, HeaderFor(inner)));
    if (!report) return std::nullopt;

    const Timeline::Scope span(timeline_, lane_, "local update");
    double norm = 0;
    GRADSUM_RETURN_IF_ERROR(Guard([&] { norm = local_->GradientNorm(); }));
    const bool loss_is_finite = std::isfinite(TotalLoss(*report));
    if (scales && loss_is_finite && !std::isfinite(norm) && loss_scale_.Shrink()) continue;
    report->set_grad_norm(norm);
    if (scales) report->set_loss_scale(inner.loss_scale());
    if (!loss_is_finite || !std::isfinite(norm)) return report;

    GRADSUM_RETURN_IF_ERROR(BlameTaskFor(CheckSharesAgree(report->changes(), local_schema_)));
    GRADSUM_RETURN_IF_ERROR(
        Guard([&] { local_->Step(ClipScale(job_.clip_grad_norm(), norm), report->lr_factor()); }));
    if (scales) loss_scale_.NoteGoodStep();
    AddLaterChanges(*work.mutable_changes_ahead(), *report);
    for (v1::DeviceSeconds& own : *report->mutable_seconds()) {
      own.set_compute(own.compute() + span.seconds());
    }
    return report;
  }
}

absl::Status Hub::PublishLocalWeights(v1::DeviceWork& work) {
  work.set_load_weights(true);
  work.mutable_assignment()->set_base(++local_versions_);
  return Guard([&] { local_->Publish(); });
}

}  // namespace gradsum
