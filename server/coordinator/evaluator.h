#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "server/coordinator/checkpointer.h"
#include "server/coordinator/consistency_policy.h"
#include "server/coordinator/evaluation_pieces.h"

namespace gradsum {

// Runs an evaluation. The workers first go through the set in pieces. If that gives predictions, a
// single worker then computes the task's own metrics from them. All of these attempts are deferred.
class Evaluator {
 public:
  struct Result {
    // Not yet logged.
    Record record;
    // Has the changes that the task's evaluate made to its attributes. They are not yet committed.
    v1::Report scored;
  };

  Evaluator(const Scheduling& parts, Checkpointer& checkpointer)
      : parts_(parts), checkpointer_(checkpointer) {}

  // Gives out work while an evaluation is due. There may be no workers, and some may be busy.
  void Schedule(const std::vector<MemberId>& workers);
  // Takes the complete attempts, and stops the run on an error. Once there is a result, the
  // evaluation is no longer due, and has counted for the best checkpoint and for early_stop.
  std::optional<Result> Collect();

  // What the model's eval() did to it in the last evaluation, such as folding an adapter. Only the
  // final model has these changes, as it would after a plain loop.
  const v1::Report& eval_mode_changes() const { return eval_mode_changes_; }

 private:
  // An evaluation that still lacks the task's own metrics.
  struct Unscored {
    Record record;
    std::vector<std::shared_ptr<const v1::WorkResponse>> predictions;
    // The workers that have evaluated, and so have the current weights and state.
    std::set<MemberId> workers;
    // The last attempt at scoring, which may have been dropped.
    uint64_t attempt = 0;
  };

  void StartScoring(Unscored& unscored, const std::vector<MemberId>& workers);
  absl::StatusOr<std::optional<Result>> CollectPieces();
  absl::StatusOr<std::optional<Result>> CollectScore();
  absl::StatusOr<std::optional<Result>> Finish(Result result);

  const Scheduling parts_;
  Checkpointer& checkpointer_;
  // At most one is set.
  std::unique_ptr<EvaluationPieces> pieces_;
  std::unique_ptr<Unscored> unscored_;
  v1::Report eval_mode_changes_;
};

}  // namespace gradsum
