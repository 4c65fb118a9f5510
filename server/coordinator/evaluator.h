#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/coordinator/checkpointer.h"
#include "server/coordinator/consistency_policy.h"

namespace gradsum {

// Runs an evaluation. That takes one attempt by all workers and, if it gives predictions, a second
// one in which a single worker computes the task's own metrics from them.
class Evaluator {
 public:
  Evaluator(const Scheduling& parts, Checkpointer& checkpointer)
      : parts_(parts), checkpointer_(checkpointer) {}

  void Start(const std::vector<MemberId>& workers);
  absl::Status Finish(Attempt& attempt);

  // What the model's eval() did to it in the last evaluation, such as folding an adapter. Only the
  // final model has these changes, as it would after a plain loop.
  const v1::Report& eval_mode_changes() const { return eval_mode_changes_; }

 private:
  const Scheduling parts_;
  Checkpointer& checkpointer_;
  // An evaluation that still lacks the task's own metrics, and what they are computed from.
  std::optional<Record> unscored_;
  std::vector<std::shared_ptr<const v1::WorkResponse>> predictions_;
  v1::Report eval_mode_changes_;
};

}  // namespace gradsum
