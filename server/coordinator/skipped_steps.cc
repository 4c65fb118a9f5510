#include "server/coordinator/skipped_steps.h"

#include <cmath>

#include <absl/strings/str_cat.h>

#include "common/base/text.h"

namespace gradsum {
namespace {

std::string WhatIsNotFinite(const Record& record) {
  for (const auto& [name, value] : record.losses) {
    if (!std::isfinite(value)) return absl::StrCat("loss \"", name, "\" is ", value);
  }
  if (std::isfinite(record.grad_norm)) return "the weights after its round are not finite";
  return absl::StrCat("the gradient's norm is ", record.grad_norm);
}

}  // namespace

SkippedSteps::SkippedSteps(int64_t most, const v1::Position& resumed)
    : most_(most),
      steps_(resumed.skipped_steps().begin(), resumed.skipped_steps().end()),
      in_a_row_(resumed.skips_in_a_row()) {}

void SkippedSteps::AddTo(v1::Position& position) const {
  position.set_skips_in_a_row(in_a_row_);
  position.mutable_skipped_steps()->Assign(steps_.begin(), steps_.end());
}

void SkippedSteps::Note(const Record& step) {
  while (!steps_.empty() && steps_.front() <= step.step - kWindow) steps_.pop_front();
  in_a_row_ = step.skipped ? in_a_row_ + 1 : 0;
  if (!step.skipped) return;
  steps_.push_back(step.step);
  cause_ = WhatIsNotFinite(step);
}

void SkippedSteps::NoteTrial(bool finite) {
  diverged_ = !finite;
  if (finite) in_a_row_ = 0;
}

void SkippedSteps::ForgiveIfTooMany() {
  if (too_many()) steps_.clear();
}

absl::Status SkippedSteps::Check() const {
  if (!too_many() && (!diverged_ || in_a_row_ == 0)) return absl::OkStatus();
  const std::string facts =
      too_many() ? absl::StrCat(steps_.size(), " of the last ", kWindow,
                                " steps were not finite, and max_skipped is ", most_)
                 : absl::StrCat("the job ends on ", Counted(in_a_row_, "skipped step"));
  return absl::AbortedError(absl::StrCat(
      facts, cause_.empty() ? "" : absl::StrCat(". In step ", steps_.back(), ", ", cause_),
      diverged_
          ? ".\nThe model has diverged, or its data is bad from the start. Try clip_grad_norm "
            "or a lower lr. With --allow-change, the job goes on from its latest checkpoint, "
            "if it has one; first remove any that is from after the divergence"
          : ".\nThe weights are sound, so those batches have bad samples. Mend them and go on "
            "with --allow-change data, or raise max_skipped to leave them out"));
}

}  // namespace gradsum
