#include "server/coordinator/evaluator.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "server/coordinator/early_stop.h"

namespace gradsum {

void Evaluator::Schedule(const std::vector<MemberId>& workers) {
  if (workers.empty()) return;
  if (unscored_) return StartScoring(*unscored_, workers);
  if (!pieces_) pieces_ = std::make_unique<EvaluationPieces>(parts_, workers);
  pieces_->HandOut(workers);
}

void Evaluator::StartScoring(Unscored& unscored, const std::vector<MemberId>& workers) {
  Dispatcher& dispatcher = parts_.dispatcher;
  if (std::ranges::count(dispatcher.attempts(), unscored.attempt, &Attempt::id) > 0) return;
  const auto current =
      std::ranges::find_if(workers, [&](MemberId id) { return unscored.workers.contains(id); });
  const MemberId worker = current != workers.end() ? *current : workers.front();
  Attempt& attempt = dispatcher.Open(Attempt::Kind::kScore, {{.worker = worker}});
  attempt.Defer();
  unscored.attempt = attempt.id();
  for (const auto& some : unscored.predictions) {
    parts_.run.out.Add(TellWorker{.worker = worker, .shared = some});
  }
  parts_.members.ToWorker(worker).mutable_score()->set_attempt(attempt.id());
}

std::optional<Evaluator::Result> Evaluator::Collect() {
  if (!pieces_ && !unscored_) return std::nullopt;
  absl::StatusOr<std::optional<Result>> result = pieces_ ? CollectPieces() : CollectScore();
  parts_.run.StopOnError(result.status());
  return std::move(result).value_or(std::nullopt);
}

absl::StatusOr<std::optional<Evaluator::Result>> Evaluator::CollectPieces() {
  const RunState& run = parts_.run;
  pieces_->Collect();
  if (!pieces_->done()) return std::nullopt;
  GRADSUM_ASSIGN_OR_RETURN(EvaluationPieces::Total total,
                           std::exchange(pieces_, nullptr)->TakeTotal());
  Record record = ToRecord(total.report);
  record.evaluation = true;
  record.at_start = run.steps == 0;
  record.step = run.steps;
  record.epoch = run.plan.EpochOfLast(run.steps);
  record.workers = static_cast<int>(total.workers.size());
  record.member = *total.workers.begin();
  eval_mode_changes_ = std::move(total.report);
  if (total.predictions.empty()) return Finish({.record = std::move(record)});

  Unscored unscored = {.record = std::move(record), .workers = std::move(total.workers)};
  int64_t predicted = 0;
  for (v1::Predictions& some : total.predictions) {
    predicted += some.values_size();
    const auto message = std::make_shared<v1::WorkResponse>();
    *message->mutable_predictions() = std::move(some);
    unscored.predictions.push_back(message);
  }
  if (predicted != run.evaluation_size) {
    return BadInput("the task's step gave predictions for ", predicted, " of the ",
                    run.evaluation_size, " evaluation samples; give one for each");
  }
  unscored_ = std::make_unique<Unscored>(std::move(unscored));
  return std::nullopt;
}

absl::StatusOr<std::optional<Evaluator::Result>> Evaluator::CollectScore() {
  const std::optional<Attempt> attempt = parts_.dispatcher.TakeCompleted(unscored_->attempt);
  if (!attempt) return std::nullopt;
  Result result = {.record = std::move(unscored_->record)};
  unscored_.reset();
  GRADSUM_ASSIGN_OR_RETURN(result.scored, attempt->TotalReport());
  for (const auto& [name, value] : ToRecord(result.scored).metrics) {
    result.record.metrics[name] = value;
  }
  return Finish(std::move(result));
}

absl::StatusOr<std::optional<Evaluator::Result>> Evaluator::Finish(Result result) {
  GRADSUM_RETURN_IF_ERROR(checkpointer_.NoteEvaluation(result.record));
  GRADSUM_RETURN_IF_ERROR(ApplyEarlyStop(parts_.run, result.record));
  parts_.run.evaluation_due = false;
  return std::optional(std::move(result));
}

}  // namespace gradsum
