#include "worker/verify/evaluation.h"

#include <utility>

#include <ATen/core/grad_mode.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "common/base/input_error.h"
#include "common/base/status.h"
#include "common/config/best_value.h"
#include "common/protocol/shares.h"
#include "common/protocol/tally.h"
#include "common/rpc/channel.h"
#include "common/tensor/guard.h"
#include "worker/model/batch_loss.h"
#include "worker/model/gathered.h"
#include "worker/model/passes.h"
#include "worker/model/terms.h"

namespace gradsum {
namespace {

// Keeps messages small enough not to hold up a control stream, unless one prediction is too large.
void SendPredictions(std::vector<std::string> predictions, int64_t first,
                     const std::function<void(v1::Predictions)>& send) {
  constexpr size_t kMessageBytes = 4 << 20;
  constexpr size_t kMostBytes = kMaxMessageBytes / 2;
  for (size_t next = 0; next < predictions.size();) {
    v1::Predictions message;
    message.set_first(first + static_cast<int64_t>(next));
    for (size_t bytes = 0; next < predictions.size() && bytes < kMessageBytes; ++next) {
      if (predictions[next].size() > kMostBytes) {
        throw InputError(absl::StrCat("the prediction for sample ", first + next, " takes ",
                                      predictions[next].size(), " bytes, but the limit is ",
                                      kMostBytes >> 20, " MiB; keep only what evaluate needs"));
      }
      bytes += predictions[next].size();
      message.add_values(std::move(predictions[next]));
    }
    send(std::move(message));
  }
}

StepResult RunPass(TaskRunner& runner, TaskStudy& study, const SampleRequest& request,
                   const v1::Range& range, LoadedBatch batch) {
  CallOptions options = runner.OptionsFor(Split::kEval, range);
  options.is_part = runner.SplitsBatchesOf(Split::kEval);
  while (batch.data) {
    Gathered gathered;
    StepResult result = runner.Call(
        batch, options, [&](const StepResult& output) { gathered = AsLeaves(output.gathered); });
    result.gathered = std::move(gathered);
    if (study.Recognizes(request, options.seed, result)) return result;
    study.CatchUp();
    batch = runner.workload().data().Take(request);
  }
  StepResult nothing;
  if (runner.workload().Evaluates()) nothing.predictions.resize(request.indices.size());
  return nothing;
}

// The terms of the whole-batch loss, if any, on the batch that begins at the position `begin`.
v1::Report RunBatchLoss(TaskRunner& runner, const TaskStudy& study, std::vector<Gathered> calls,
                        int64_t begin) {
  int64_t samples = 0;
  for (const Gathered& call : calls) samples += call.values.empty() ? 0 : call.samples;
  if (samples == 0) return {};
  if (!study.gathers() && runner.SplitsBatchesOf(Split::kEval)) {
    throw InputError(
        "the step gathers values in evaluation, though it didn't on the first samples; gather on "
        "all samples, or set evaluation.batch_size in the job");
  }
  const WatchedTensor::Scope watching;
  const at::NoGradGuard no_grad;
  const size_t count = calls.size();
  runner.state().Begin(Workload::Mode::kEval);
  const BatchLoss loss(std::move(calls), [&](const Gathered& batch) {
    return runner.CallBatchLoss(batch, runner.OptionsForBatchLoss(Split::kEval, begin));
  });
  v1::Report terms = loss.StartReport(0, count, samples)();
  runner.state().End();
  runner.state().UndoAttributes();
  return terms;
}

// Whether an evaluation has the figures that checkpoint.best and early_stop name.
absl::Status CheckWatchedKeys(const v1::Job& job, const v1::Report& report) {
  std::map<std::string, double> losses;
  std::map<std::string, double> metrics;
  for (const v1::Term& term : report.losses()) losses[term.name()] = 0;
  for (const v1::Term& term : report.metrics()) metrics[term.name()] = 0;
  absl::Status status;
  if (job.checkpoint().enabled() && !job.checkpoint().best().key().empty()) {
    status.Update(BestValue(job.checkpoint().best(), 0, losses, metrics).status());
  }
  if (job.has_early_stop()) {
    status.Update(EarlyStopValue(job.early_stop().rule(), 0, losses, metrics).status());
  }
  return status;
}

}  // namespace

std::vector<v1::Range> EvaluationPassesOver(const TaskRunner& runner, const TaskStudy& study,
                                            v1::Range unit, int64_t pass_size) {
  const int64_t group_size = runner.job().group_size();
  if (!study.gathers() || !runner.SplitsBatchesOf(Split::kEval) ||
      (study.evaluates_whole_batches() && group_size == 0)) {
    return {unit};
  }
  unit.clear_groups();
  unit.clear_group_size();
  return PassesOver(InGroups(unit, group_size), pass_size);
}

v1::Report EvaluateShare(TaskRunner& runner, TaskStudy& study, const v1::Range& share,
                         int64_t pass_size, const EvaluationHandlers& handlers) {
  const absl::Cleanup rest = [&] { Guard([&] { runner.state().Rest(); }).IgnoreError(); };
  std::vector<v1::Range> passes;
  // The positions at which each unit ends and begins.
  std::map<int64_t, int64_t> units;
  for (const v1::Range& unit : PassesOver(share, pass_size)) {
    std::ranges::copy(EvaluationPassesOver(runner, study, unit, pass_size),
                      std::back_inserter(passes));
    units[unit.end()] = unit.begin();
  }
  const bool by_batch = !runner.SplitsBatchesOf(Split::kEval);
  v1::Report total;
  std::vector<Gathered> gathered;
  for (size_t i = 0; i < passes.size(); ++i) {
    const SampleRequest request = runner.RequestFor(Split::kEval, passes[i]);
    Measurement::Call call;
    runner.OnSamples(request, [&] {
      LoadedBatch batch = runner.workload().data().Take(request);
      if (i + 1 < passes.size()) {
        runner.workload().data().Prefetch({runner.RequestFor(Split::kEval, passes[i + 1])});
      }
      const int64_t readable = batch.samples;
      StepResult result = RunPass(runner, study, request, passes[i], std::move(batch));
      call = {ReadReport(result), StartReading(result.other_divisors)()};
      call.report.set_samples(SizeOf(passes[i]));
      v1::Report report = by_batch ? AsBatchValues(call.report, readable) : call.report;
      gathered.push_back(std::move(result.gathered));
      if (const auto unit = units.find(passes[i].end()); unit != units.end()) {
        AddBatchTerms(report,
                      RunBatchLoss(runner, study, std::exchange(gathered, {}), unit->second));
      }
      ThrowIfError(AddReport(total, report));
      SendPredictions(std::move(result.predictions), passes[i].begin(), handlers.on_predictions);
    });
    *total.mutable_changes() = runner.state().eval_mode_changes();
    handlers.on_pass(request, call);
  }
  return total;
}

v1::Report ScorePredictions(TaskRunner& runner, std::vector<std::string> predictions) {
  v1::Report report;
  report.set_samples(std::ssize(predictions));
  if (runner.workload().Evaluates()) std::erase(predictions, "");
  const absl::Cleanup rest = [&] { Guard([&] { runner.state().Rest(); }).IgnoreError(); };
  const WatchedTensor::Scope watching;
  runner.state().Begin(Workload::Mode::kEval);
  for (const auto& [name, value] : runner.workload().Evaluate(predictions)) {
    v1::Term& metric = *report.add_metrics();
    metric.set_name(name);
    metric.set_total(value);
    metric.set_is_sum(true);
  }
  if (std::string collected = runner.workload().CollectedByEvaluate(); !collected.empty()) {
    report.add_collected(std::move(collected));
  }
  for (const AttributeChange& change : runner.state().End()) {
    if (change.obstacle != AttributeChange::Obstacle::kNone) {
      // Such as a list of past results, or a file.
      runner.workload().attributes().Ignore(change.name);
      continue;
    }
    v1::StateChange& added = *report.add_changes();
    added.set_attribute(change.name);
    added.set_data(change.value);
  }
  runner.state().CheckSize(report);
  return report;
}

v1::Report EvaluateAlone(TaskRunner& runner, TaskStudy& study, int64_t samples, int64_t pass_size) {
  const v1::Range set =
      EvaluationSet(runner.job(), samples, study.evaluates_whole_batches(), study.gathers());
  std::vector<std::string> predictions;
  v1::Report report = EvaluateShare(
      runner, study, set, pass_size, {[&](const v1::Predictions& some) {
        predictions.insert(predictions.end(), some.values().begin(), some.values().end());
      }});
  if (predictions.empty()) return report;
  report.mutable_metrics()->MergeFrom(ScorePredictions(runner, std::move(predictions)).metrics());
  return report;
}

void TryEvaluationEarly(TaskRunner& runner, TaskStudy& study, int64_t pass_size) {
  const int64_t size = runner.evaluation_size();
  const int64_t batch_size = runner.job().evaluation().batch_size();
  const SampleRequest samples =
      SamplesAt(runner, Split::kEval, 0, batch_size > 0 ? batch_size : pass_size);
  if (size == 0) return;
  const Measurement tried = Probe(runner, Workload::Mode::kTrain).Terms({samples});
  if (absl::IsResourceExhausted(tried.status)) return;
  if (!tried.status.ok()) {
    const absl::Status failure = WithContext(
        tried.status,
        "evaluation, which is tried before the first step unless the job has `verify: false`");
    // So that SplitCheck::Explain looks at these samples.
    runner.NoteFailedSamples(samples);
    ThrowIfError(failure);
  }

  if (CheckWatchedKeys(runner.job(), tried.sum).ok()) return;
  // The task's evaluate may fail on a few samples, or give fewer figures than on all.
  absl::Status found;
  for (const int64_t count : {SizeOf(samples), size}) {
    v1::Report report;
    if (!Guard([&] { report = EvaluateAlone(runner, study, count, pass_size); }).ok()) return;
    found = CheckWatchedKeys(runner.job(), report);
    if (found.ok() || count == size) break;
  }
  ThrowIfError(found);
}

}  // namespace gradsum
