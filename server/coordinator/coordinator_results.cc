#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

using Kind = Attempt::Kind;

std::string WhatIsNotFinite(const Record& record) {
  for (const auto& [name, value] : record.losses) {
    if (!std::isfinite(value)) return absl::StrCat("loss \"", name, "\" is ", value);
  }
  return absl::StrCat("the gradient's norm is ", record.grad_norm);
}

}  // namespace

absl::Status Coordinator::FinishAttempt(Attempt& attempt) {
  if (attempt.kind() == Kind::kUpload) {
    if (!kept_.Whole()) return absl::DataLossError("the upload of the model was incomplete");
    version_ = attempt.id();
    return absl::OkStatus();
  }
  GRADSUM_ASSIGN_OR_RETURN(const v1::Report report, attempt.TotalReport());
  Record record = ToRecord(report);
  record.evaluation = attempt.kind() != Kind::kTrain;
  record.step = record.evaluation ? steps_ : steps_ + 1;
  record.epoch = plan_.Batch(record.step - 1).epoch() + 1;
  record.workers = static_cast<int>(attempt.workers().size());
  return record.evaluation ? FinishEvaluation(attempt, std::move(record))
                           : FinishStep(attempt, report, std::move(record));
}

absl::Status Coordinator::FinishEvaluation(Attempt& attempt, Record record) {
  predictions_ = attempt.TakePredictions();
  if (unscored_) {
    for (const auto& [name, value] : record.metrics) unscored_->metrics[name] = value;
    record = *unscored_;
    unscored_.reset();
  }
  if (predictions_.empty()) {
    commands_.emplace_back(std::move(record));
    evaluation_due_ = false;
    return absl::OkStatus();
  }
  int64_t predicted = 0;
  for (const auto& [first, some] : predictions_) predicted += some.values_size();
  if (predicted != evaluation_size_) {
    return BadInput("the task's step gave predictions for ", predicted, " of the ",
                    evaluation_size_, " evaluation samples; give one for each");
  }
  unscored_ = std::move(record);
  return absl::OkStatus();
}

absl::Status Coordinator::FinishStep(const Attempt& attempt, const v1::Report& report,
                                     Record record) {
  record.lr = job_.optimizer().defaults().lr() * report.lr_factor();
  record.grad_norm = attempt.GradientNorm();
  record.skipped = !std::isfinite(record.loss) || !std::isfinite(record.grad_norm);
  if (job_.precision() == v1::PRECISION_FP16) {
    record.loss_scale = loss_scale_.value();
    // With the step still to do, the next attempt is at the same batch.
    if (record.skipped && std::isfinite(record.loss) && loss_scale_.Shrink()) {
      return absl::OkStatus();
    }
    if (!record.skipped) loss_scale_.NoteGoodStep();
  }
  ++steps_;
  evaluation_due_ = evaluation_size_ > 0 && plan_.EvaluatesAfter(steps_);
  commands_.emplace_back(record);
  if (record.skipped) {
    if (++skips_in_a_row_ == 1) {
      Warn(absl::StrCat("skipped step ", steps_, ": ", WhatIsNotFinite(record)));
    }
    if (skips_in_a_row_ < kMaxSkips) return absl::OkStatus();
    return absl::AbortedError(absl::StrCat(
        kMaxSkips, " steps in a row were not finite. In step ", steps_, ", ",
        WhatIsNotFinite(record), ". Try a lower lr or clip_grad_norm, and check the data"));
  }

  GRADSUM_RETURN_IF_ERROR(kept_.Commit(report));
  version_ = attempt.id();
  skips_in_a_row_ = 0;
  ExplainOnce(report);
  return absl::OkStatus();
}

void Coordinator::ExplainOnce(const v1::Report& report) {
  if (report.exchanges() > 0 && explained_.insert("").second) {
    Say(absl::StrCat("BatchNorm uses the whole batch's statistics, which takes ",
                     report.exchanges(), " exchanges a step. With group_size it would take none"));
  }
  for (const int buffer : report.divergent_buffers()) {
    if (buffer < 0 || buffer >= partition_.schema().kept_size()) continue;
    const std::string& name = partition_.schema().kept(buffer).names(0);
    if (!explained_.insert(name).second) continue;
    Warn(absl::StrCat("forward changes the buffer \"", name,
                      "\" differently on different devices, so the result may differ from one ",
                      "device's. It keeps the first share's value"));
  }
  for (const std::string& name : report.changed_parameters()) {
    if (!explained_.insert(name).second) continue;
    Warn(absl::StrCat("forward changes the parameter \"", name,
                      "\" in place. The servers don't see ",
                      "that change, so the result may differ from one device's"));
  }
}

}  // namespace gradsum
