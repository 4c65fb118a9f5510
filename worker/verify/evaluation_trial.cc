#include "worker/verify/evaluation_trial.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/config/best_value.h"
#include "common/tensor/guard.h"
#include "worker/verify/evaluation.h"

namespace gradsum {
namespace {

absl::Status CheckBestKey(const v1::BestRule& rule, const v1::Report& report) {
  std::map<std::string, double> losses;
  std::map<std::string, double> metrics;
  for (const v1::Term& term : report.losses()) losses[term.name()] = 0;
  for (const v1::Term& term : report.metrics()) metrics[term.name()] = 0;
  return BestValue(rule, 0, losses, metrics).status();
}

}  // namespace

void TryEvaluationEarly(TaskRunner& runner, TaskStudy& study, int64_t pass_size) {
  const int64_t size = runner.size(Split::kEval);
  const SampleRequest samples = SamplesAt(runner, Split::kEval, 0, pass_size);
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

  const v1::Checkpointing& rules = runner.job().checkpoint();
  if (!rules.enabled() || rules.best().key().empty() ||
      CheckBestKey(rules.best(), tried.sum).ok()) {
    return;
  }
  // The task's evaluate may fail on a few samples, or give fewer figures than on all.
  absl::Status found;
  for (const int64_t count : {SizeOf(samples), size}) {
    v1::Report report;
    if (!Guard([&] { report = EvaluateAlone(runner, study, count, pass_size); }).ok()) return;
    found = CheckBestKey(rules.best(), report);
    if (found.ok() || count == size) break;
  }
  ThrowIfError(found);
}

}  // namespace gradsum
