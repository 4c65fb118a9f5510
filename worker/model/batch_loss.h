#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "worker/model/terms.h"
#include "worker/task/step_result.h"

namespace gradsum {

// A batch's whole-batch loss on one device. Every device computes all of it, and sends backward
// only the gradient of its own calls' values, so backward needs no exchange. Throws.
class BatchLoss {
 public:
  // Gives the losses and metrics of the whole batch's values.
  using Function = std::function<StepResult(const Gathered&)>;

  // `calls` are all of the batch's calls of the step, in order, as from AsLeaves.
  BatchLoss(std::vector<Gathered> calls, const Function& function);

  // Finds the gradient of the calls [first, end), and frees the loss's graph. Parameters that the
  // loss itself uses get their gradient from the device that has the batch's first call.
  void Backward(size_t first, size_t end, double loss_scale);

  // `result`, which is that of one of those calls, with one more loss. Its value means nothing, but
  // its backward gives the gathered values their gradient.
  StepResult WithGradient(size_t call, StepResult result) const;

  // A share's part of the losses and metrics, for AddBatchTerms. It has the calls [first, end), and
  // weighs `weight` in a mean. Call it before Backward.
  PendingReport StartReport(size_t first, size_t end, int64_t weight) const;

 private:
  std::vector<Gathered> calls_;
  StepResult terms_;
  double loss_scale_ = 1;
};

// Adds the terms of a whole-batch loss to the step's. Throws if both have a term of one name.
void AddBatchTerms(v1::Report& step, const v1::Report& batch_terms);

}  // namespace gradsum
