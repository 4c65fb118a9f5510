#include "worker/verify/verify.h"

#include <algorithm>
#include <tuple>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include "common/base/input_error.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/protocol/shares.h"
#include "common/protocol/tally.h"
#include "common/tensor/guard.h"
#include "worker/model/passes.h"
#include "worker/model/terms.h"
#include "worker/verify/cause.h"
#include "worker/verify/evaluation.h"
#include "worker/verify/verdict.h"

namespace gradsum {
namespace {

using Fault = std::optional<std::string>;
using Row = std::pair<std::string, Difference>;

constexpr int64_t kBatches = 3;
constexpr int64_t kPreferredSize = 32;
constexpr size_t kMostGradients = 10;

std::string Verdict(const Difference& difference) {
  if (difference.beyond_rounding) return absl::StrFormat("%10.1e  DIFFERS", difference.largest);
  if (difference.random) return "         -  random, no steady difference";
  if (difference.largest < 0) return "         -  not finite, not judged";
  return absl::StrFormat("%10.1e  ok", difference.largest);
}

std::vector<Row> Worst(std::vector<Row> gradients) {
  if (gradients.size() <= kMostGradients) return gradients;
  std::ranges::stable_sort(gradients, std::greater(), [](const Row& row) {
    return std::tuple(row.second.beyond_rounding, row.second.largest < 0, row.second.largest);
  });
  gradients.resize(kMostGradients);
  return gradients;
}

// Lines with the largest difference of each loss and metric, and of the worst gradients.
std::string FormatTable(const Comparison& comparison) {
  std::vector<std::pair<const char*, std::vector<Row>>> sections = {
      {"loss", {}}, {"metric", {}}, {"gradient", Worst(comparison.gradients)}};
  for (const auto& [name, term] : comparison.terms) {
    sections[name.is_metric ? 1 : 0].second.emplace_back(name.name, term);
  }
  if (comparison.reference) {
    sections[0].second.emplace_back("reference_loss", *comparison.reference);
  }
  int width = std::ssize("gradient");
  for (const auto& [title, rows] : sections) {
    for (const Row& row : rows) width = std::max(width, static_cast<int>(row.first.size()));
  }
  std::string text;
  for (const auto& [title, rows] : sections) {
    if (!rows.empty()) absl::StrAppendFormat(&text, "\n  %-*s  difference\n", width, title);
    for (const auto& [name, difference] : rows) {
      absl::StrAppendFormat(&text, "  %-*s  %s\n", width, Printable(name), Verdict(difference));
    }
  }
  if (const int64_t more = std::ssize(comparison.gradients) - std::ssize(sections[2].second);
      more > 0) {
    absl::StrAppend(&text, "  and ", Counted(more, "other parameter"), ", none worse\n");
  }
  return text;
}

int64_t CallSize(const v1::Job& job) {
  return job.group_size() > 0 ? job.group_size() : job.batch_size();
}

// Small batches are quicker, but a task may run only on the size that training gives it.
std::vector<Trial> ChooseTrials(Probe& probe, Split split) {
  TaskRunner& runner = probe.runner();
  const int64_t full = CallSize(runner.job());
  std::vector<SampleRequest> batches =
      PickBatches(runner, split, kBatches, std::clamp<int64_t>(full, 2, kPreferredSize));
  if (!batches.empty() && !probe.Calibrate(batches[0]).status.ok()) {
    batches = PickBatches(runner, split, kBatches, full);
  }
  std::vector<Trial> trials;
  for (const SampleRequest& batch : batches) {
    Trial& trial = trials.emplace_back(Trial{batch});
    if (SizeOf(batch) > 1) trial.splits.push_back(CutUnevenly(batch));
    if (SizeOf(batch) > 2) trial.splits.push_back(CutEvenly(batch, SizeOf(batch)));
  }
  return trials;
}

// An epoch's last batch may have groups of another size.
Fault FindFailingGroup(Probe& probe, const SampleRequest& working) {
  const TaskRunner& runner = probe.runner();
  const int64_t samples = runner.sampler(Split::kTrain).trial_size();
  const int64_t size = std::min(runner.job().batch_size(), samples);
  for (const int64_t begin :
       {int64_t{0}, (samples - (runner.job().drop_last() ? size : 1)) / size * size}) {
    v1::Range batch;
    batch.set_begin(begin);
    batch.set_end(std::min(begin + size, samples));
    const std::vector<v1::Range> groups = PassesOver(InGroups(batch, runner.job().group_size()));
    for (const v1::Range& group : {groups.front(), groups.back()}) {
      const Measurement measured =
          probe.Gradients({SamplesAt(runner, Split::kTrain, group.begin(), group.end())});
      if (measured.status.ok()) continue;
      return absl::StrCat("The step fails on a group: ", measured.status.message(), "\n",
                          ExplainFailure(probe, working, SizeOf(group)).text);
    }
  }
  return std::nullopt;
}

// What training would refuse in its first step: wrong counts, and state that can't commit.
Fault FindFirstStepFault(Probe& probe, const TaskStudy& study, const Parts& parts) {
  Workload& workload = probe.runner().workload();
  Measurement measured = probe.Terms(parts, {.reads_state = true});
  if (measured.calls.size() != parts.size()) return std::nullopt;
  const absl::Status status = Guard([&] {
    v1::Report sum;
    for (size_t i = 0; i < parts.size(); ++i) {
      Measurement::Call& call = measured.calls[i];
      // The task's counts leave out the whole-batch loss.
      for (const TermName& name : measured.batch_terms) {
        auto& terms = *call.report.mutable_losses();
        const auto term = std::ranges::find(terms, name.name, &v1::Term::name);
        if (!name.is_metric && term != terms.end()) terms.erase(term);
      }
      SampleRequest part = parts[i];
      part.collate_seed = Mix(0);
      if (const auto announced = workload.data().Counts(workload.data().Take(part))) {
        CheckCounts(*announced, call.report);
      }
      study.AddAttributeChanges(call.attributes, /*splits=*/true, call.report);
      ThrowIfError(AddReport(sum, call.report));
    }
    ThrowIfError(CheckSharesAgree(sum.changes(), probe.runner().replica().schema()));
  });
  if (status.ok()) return std::nullopt;
  return absl::StrCat("First difference: ", status.message());
}

Fault FindUnjudged(const Comparison& comparison) {
  bool any_loss = false;
  for (const auto& [name, term] : comparison.terms) {
    if (name.is_metric) continue;
    any_loss = true;
    if (term.largest < 0 && !term.random && !comparison.calls.empty()) {
      return name.Label() + " could not be judged: it is not finite.";
    }
  }
  return any_loss ? Fault() : "Nothing was verified: the step gives no loss.";
}

Fault VerifyOn(TaskRunner& runner, const TaskStudy& study, Split split, std::ostream& report) {
  Probe probe(runner, Workload::Mode::kTrainWithoutDropout);
  const std::vector<Trial> trials = ChooseTrials(probe, split);
  if (trials.empty()) return std::nullopt;
  report << "Comparing " << trials.size() << (split == Split::kTrain ? " training" : " evaluation")
         << (trials.size() == 1 ? " batch" : " batches") << " of "
         << Counted(SizeOf(trials[0].whole), "sample") << " whole and split, on " << runner.device()
         << ", with dropout off and BatchNorm fixed.\n"
         << std::flush;
  const Comparison comparison = Compare(probe, trials);
  ThrowIfError(comparison.whole_failure);
  if (!comparison.calls.empty()) report << FormatTable(comparison) << "\n";
  if (comparison.terms.contains({false, kStandInForBatchLoss})) {
    report << "batch_loss fails on so few samples, so the table compares what it is given.\n";
    const SampleRequest batch = SamplesAt(runner, split, 0, runner.job().batch_size());
    ThrowIfError(
        probe.Terms({batch}, {.call = {.with_gradients = false, .is_part = false}}).status);
  }

  const bool in_groups = runner.job().group_size() > 0;
  Fault fault = FindWrongResult(probe, comparison);
  if (!fault && !in_groups) fault = FindPossibleStop(probe, comparison);
  if (split == Split::kEval) return fault;
  if (!fault && in_groups) fault = FindFailingGroup(probe, trials[0].whole);
  if (!fault) {
    const Parts parts = trials[0].splits.empty() ? Parts{trials[0].whole} : trials[0].splits[0];
    fault = FindFirstStepFault(probe, study, parts);
  }
  return fault ? fault : FindUnjudged(comparison);
}

}  // namespace

absl::Status VerifySplitting(TaskRunner& runner, std::ostream& report) {
  if (runner.sampler(Split::kTrain).trial_size() == 0) {
    throw InputError("the task has no training samples");
  }
  runner.workload().data().CheckSeeding(SamplesAt(runner, Split::kTrain, 0, kPreferredSize));
  TaskStudy study(runner);
  study.TryTraining();
  study.TryEvaluation();
  Fault fault = VerifyOn(runner, study, Split::kTrain, report);
  if (!fault) {
    TryEvaluationEarly(runner, study, CallSize(runner.job()));
    if (runner.SplitsBatchesOf(Split::kEval)) fault = VerifyOn(runner, study, Split::kEval, report);
  }
  if (fault) {
    for (const absl::string_view line : absl::StrSplit(*fault, '\n')) {
      report << Printable(line) << "\n";
    }
    return absl::AbortedError("this task may not train to the one-device result");
  }
  report << (runner.job().group_size() > 0
                 ? "Any devices make the same calls of the step, and their results add up as they "
                   "should.\n"
                 : "Splitting the batch changes no loss, no metric and no gradient.\n");
  return absl::OkStatus();
}

}  // namespace gradsum
