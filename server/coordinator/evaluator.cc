#include "server/coordinator/evaluator.h"

#include <utility>

#include "common/base/status.h"
#include "common/protocol/shares.h"

namespace gradsum {

using Kind = Attempt::Kind;

void Evaluator::Start(const std::vector<MemberId>& workers) {
  RunState& run = parts_.run;
  if (unscored_) {
    const MemberId worker = workers.front();
    const uint64_t attempt = parts_.dispatcher.Open(Kind::kScore, {{.worker = worker}}).id();
    for (const auto& some : predictions_) run.out.Add(TellWorker{.worker = worker, .shared = some});
    return parts_.members.ToWorker(worker).mutable_score()->set_attempt(attempt);
  }
  v1::Range set;
  set.set_end(run.evaluation_size);
  set = run.job.group_size() == 0 && run.model && run.model->evaluates_whole_batches()
            ? InBatches(set, run.job.batch_size())
            : InGroups(set, run.job.group_size());
  parts_.dispatcher.Assign(workers,
                           {.kind = Kind::kEvaluate,
                            .batch = run.steps,
                            .shares = parts_.planner.Among(workers).ForEvaluation(
                                set, run.plan.Batch(run.steps), SizeOf(run.plan.Batch(0)))});
}

absl::Status Evaluator::Finish(Attempt& attempt) {
  RunState& run = parts_.run;
  GRADSUM_ASSIGN_OR_RETURN(const v1::Report report, attempt.TotalReport());
  Record record = ToRecord(report);
  if (unscored_) {
    run.model_state.Commit(report);
    for (const auto& [name, value] : record.metrics) unscored_->metrics[name] = value;
    record = *unscored_;
    unscored_.reset();
  } else {
    eval_mode_changes_ = report;
    record.evaluation = true;
    record.step = run.steps;
    record.epoch = run.plan.EpochOfLast(run.steps);
    record.workers = static_cast<int>(attempt.shares().size());
    record.member = attempt.shares().front().worker;
  }

  predictions_.clear();
  int64_t predicted = 0;
  for (auto& [first, some] : attempt.TakePredictions()) {
    predicted += some.values_size();
    const auto message = std::make_shared<v1::WorkResponse>();
    *message->mutable_predictions() = std::move(some);
    predictions_.push_back(message);
  }
  if (predictions_.empty()) {
    GRADSUM_RETURN_IF_ERROR(checkpointer_.NoteEvaluation(record));
    run.out.Add(std::move(record));
    run.evaluation_due = false;
    return absl::OkStatus();
  }
  if (predicted != run.evaluation_size) {
    return BadInput("the task's step gave predictions for ", predicted, " of the ",
                    run.evaluation_size, " evaluation samples; give one for each");
  }
  unscored_ = std::move(record);
  return absl::OkStatus();
}

}  // namespace gradsum
