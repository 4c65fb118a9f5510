#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/model/batch_loss.h"
#include "worker/model/task_runner.h"
#include "worker/trainer/batch_collective.h"
#include "worker/verify/study.h"

namespace gradsum {

// One device's part in the whole-batch loss of one attempt. The loss runs once, in the call of the
// device's first pass, between forward and backward. Later passes have run forward only before
// that, and are replayed after it. Without gathered values, nothing here does anything. Throws.
class BatchLossShare {
 public:
  // `collective` is null if no other device has samples.
  BatchLossShare(TaskRunner& runner, BatchCollective* collective, const v1::Assignment& assignment)
      : runner_(runner), collective_(collective), assignment_(assignment) {}

  // Keeps what one of the device's `passes` has gathered.
  void Note(size_t pass, size_t passes, const Gathered& gathered);
  bool is_needed() const;

  // Gathers, and runs the loss forward and backward. Returns false if the attempt was dropped.
  bool Run();
  // See BatchLoss.
  StepResult WithGradient(size_t pass, const StepResult& result) const;

  // Passes must agree on their changes to the model's state, so with several, this takes the loss's
  // changes out of the first pass's report. AddTo puts them back.
  void SetChangesAside(v1::Report& first_pass, const TaskStudy& study);
  // `total` is the sum of the passes' reports. Calls nothing of the task's.
  void AddTo(v1::Report& total) const;

 private:
  TaskRunner& runner_;
  BatchCollective* const collective_;
  const v1::Assignment& assignment_;

  std::vector<Gathered> own_;
  // The place of the device's first pass among the batch's calls.
  size_t first_ = 0;
  std::optional<BatchLoss> loss_;
  PendingReport terms_;
  // With several passes: the first one's changes before the loss ran, and after.
  v1::Report before_;
  std::vector<AttributeChange> attributes_before_;
  v1::Report after_;
};

}  // namespace gradsum
