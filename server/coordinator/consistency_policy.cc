#include "server/coordinator/consistency_policy.h"

#include <cmath>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/protocol/state_changes.h"

namespace gradsum {

void ConsistencyPolicy::Explain(const Scheduling& parts,
                                const std::vector<MemberId>& workers) const {
  const int64_t groups = parts.run.plan.Batch(0).groups();
  if (groups == 0 || groups >= std::ssize(parts.members.DevicesOf(workers))) return;
  parts.run.out.Warn(absl::StrCat("a batch has only ", Counted(groups, "group"),
                                  ", so some devices will be idle; lower group_size to use them"));
}

void ConsistencyPolicy::TryWeights(const Scheduling& parts,
                                   const std::vector<MemberId>& /*workers*/) {
  parts.run.skipped.NoteTrial(parts.run.steps > 1 && parts.run.skipped.in_a_row() == 1);
}

absl::StatusOr<ConsistencyPolicy::Verdict> ConsistencyPolicy::JudgeGradient(
    RunState& run, const Attempt& attempt, const v1::Report& total) {
  Verdict verdict;
  GRADSUM_ASSIGN_OR_RETURN(verdict.steps, attempt.Records());
  const bool loss_is_finite = std::isfinite(verdict.steps[0].loss);
  verdict.commits = loss_is_finite && std::isfinite(attempt.GradientNorm());
  if (run.job.precision() == v1::PRECISION_FP16) {
    const double scale = verdict.steps[0].loss_scale = attempt.inputs().loss_scale;
    const bool overflowed = loss_is_finite && !verdict.commits;
    // Another attempt's overflow may have lowered the scale since this one began.
    if (overflowed && (run.loss_scale.value() < scale || run.loss_scale.Shrink())) return Verdict();
    if (verdict.commits) run.loss_scale.NoteGoodStep();
  }
  if (verdict.commits) {
    GRADSUM_RETURN_IF_ERROR(CheckSharesAgree(total.changes(), run.partition.schema()));
  }
  return verdict;
}

}  // namespace gradsum
