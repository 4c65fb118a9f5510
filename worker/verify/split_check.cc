#include "worker/verify/split_check.h"

#include <algorithm>
#include <functional>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "common/base/input_error.h"
#include "common/base/status.h"
#include "common/protocol/shares.h"
#include "common/tensor/guard.h"
#include "worker/verify/cause.h"
#include "worker/verify/evaluation.h"
#include "worker/verify/verdict.h"

namespace gradsum {
namespace {

constexpr int64_t kMostSamples = 8;
// A task may have a metric, or a loss, for each of a thousand classes.
constexpr int kMostChecksOfMetrics = 8;
constexpr int kMostChecksOfLosses = 64;
// Each check that comes by the number of steps is this many times later than the last.
constexpr int64_t kSpacing = 8;
constexpr absl::Duration kBetweenLines = absl::Seconds(5);

}  // namespace

void SplitCheck::Before(const Attempt& attempt) {
  if (runner_.job().skips_check()) return;
  last_line_ = absl::Now();
  if (!tried_evaluation_ || (attempt.splits && next_check_ == 0)) {
    last_check_ = attempt.steps;
    CheckFirst(attempt);
  } else if (attempt.splits &&
             (attempt.steps >= next_check_ || (attempt.is_last && attempt.steps > last_check_))) {
    try {
      CheckAgain(attempt.first_pass);
    } catch (const InputError& error) {
      throw InputError(absl::StrCat(error.what(), "\nThe steps after step ", last_check_,
                                    " may be affected too, so train again from before them."));
    }
    last_check_ = attempt.steps;
  }
  upcoming_ = attempt.first_pass;
  upcoming_.set_begin(attempt.first_pass.end());
  upcoming_.set_end(upcoming_.begin() + batch_size_ / 2);
  while (attempt.splits && next_check_ <= attempt.steps) {
    next_check_ = std::max<int64_t>(next_check_, 1) * kSpacing;
  }
  CatchUp();
}

void SplitCheck::CheckFirst(const Attempt& attempt) {
  const int64_t pass_size = SizeOf(attempt.first_pass);
  batch_size_ = std::clamp<int64_t>(pass_size, attempt.fills_memory ? 2 : 4, kMostSamples);
  const int64_t batches = pass_size > 2 ? 3 : 2;
  if (attempt.splits) {
    on_progress_("checking that splitting a batch doesn't change its result");
    runner_.workload().data().CheckSeeding(SamplesAt(runner_, Split::kTrain, 0, kMostSamples));
    CheckUntrainedTensors();
    CompareBatches(Split::kTrain, batches, /*splits=*/true);
  } else if (runner_.workload().HasReferenceLoss()) {
    CompareBatches(Split::kTrain, batches, /*splits=*/false);
  }
  // Some faults need many samples, such as a mean over the hardest 100. Without gradients, there is
  // room for two shares.
  const SampleRequest large =
      SamplesAt(runner_, Split::kTrain, 0, std::min(2 * pass_size, runner_.job().batch_size()));
  if (attempt.splits && !attempt.fills_memory && runner_.job().group_size() == 0 &&
      SizeOf(large) > batch_size_) {
    Judge({{large, {CutEvenly(large, 2)}, /*with_gradients=*/false}}).IgnoreError();
  }
  if (!std::exchange(tried_evaluation_, true)) TryEvaluationEarly(runner_, study_, pass_size);
  if (attempt.splits && runner_.SplitsBatchesOf(Split::kEval)) {
    CompareBatches(Split::kEval, 1, /*splits=*/true);
  }
}

// For a part of a loss whose weight has grown from 0. Rounding can flip a choice, such as an
// expert's, in one batch, so a difference counts only if the check's own batches show it too.
void SplitCheck::CheckAgain(const v1::Range& upcoming) {
  v1::Range range = upcoming;
  range.set_end(range.begin() + batch_size_);
  // An epoch may end with a single sample.
  if (SizeOf(runner_.TrialRequestNear(range)) == 1) {
    range.set_begin(std::max<int64_t>(range.begin() - 1, 0));
  }
  const SampleRequest samples = runner_.TrialRequestNear(range);
  bool with_gradients = true;
  if (SizeOf(samples) > 1) {
    Probe probe(runner_, Workload::Mode::kTrainWithoutDropout);
    const Comparison comparison = CompareWithProgress(probe, {{samples, {CutUnevenly(samples)}}});
    const auto differs = [](const auto& named) { return named.second.beyond_rounding; };
    with_gradients = std::ranges::none_of(comparison.terms, differs);
    if (with_gradients && std::ranges::none_of(comparison.gradients, differs)) return;
  }
  CompareBatches(Split::kTrain, 2, /*splits=*/true, with_gradients);
}

// Shares of one size may agree on a value that is not the whole batch's, such as a count of
// samples.
void SplitCheck::CheckUntrainedTensors() {
  const SampleRequest samples = SamplesAt(runner_, Split::kTrain, 0, 3);
  if (SizeOf(samples) < 2 || !runner_.state().ChangesUntrainedTensors()) return;
  const Measurement measured =
      Probe(runner_, Workload::Mode::kTrain).Terms(CutUnevenly(samples), {.reads_state = true});
  // Parts that call other norm layers also count other batches. The comparison names that cause.
  if (measured.status.ok() &&
      std::ranges::adjacent_find(measured.calls, std::not_equal_to(),
                                 &Measurement::Call::norm_layers) == measured.calls.end()) {
    ThrowIfError(CheckSharesAgree(measured.sum.changes(), runner_.replica().schema()));
  }
}

void SplitCheck::CompareBatches(Split split, int64_t batches, bool splits, bool with_gradients) {
  for (; batch_size_ >= 2; batch_size_ /= 2) {
    std::vector<Trial> trials;
    for (const SampleRequest& batch : PickBatches(runner_, split, batches, batch_size_)) {
      Trial& trial = trials.emplace_back(Trial{batch, {}, with_gradients});
      // A step that needs an even number of samples can still take halves.
      if (splits && SizeOf(batch) > 1) {
        trial.splits = {trials.size() == 2 ? CutEvenly(batch, 2) : CutUnevenly(batch)};
      }
    }
    if (!absl::IsResourceExhausted(Judge(trials)) || batch_size_ < 4) return;
  }
}

Comparison SplitCheck::CompareWithProgress(Probe& probe, const std::vector<Trial>& trials) {
  return Compare(probe, trials, [&](size_t done) {
    if (absl::Now() - last_line_ < kBetweenLines) return on_progress_("");
    last_line_ = absl::Now();
    const bool training = trials[0].whole.split == Split::kTrain;
    on_progress_(absl::StrCat("still checking: ", done, " of ", trials.size(),
                              training ? " training" : " evaluation", " batches are done"));
  });
}

// A call that fails here is left to training, which may never make it.
absl::Status SplitCheck::Judge(const std::vector<Trial>& trials) {
  if (trials.empty()) return absl::OkStatus();
  const Split split = trials[0].whole.split;
  Probe probe(runner_, Workload::Mode::kTrainWithoutDropout);
  const Comparison comparison = CompareWithProgress(probe, trials);
  if (const std::optional<std::string> fault = FindWrongResult(probe, comparison)) {
    throw InputError("this task would not train to the one-device result.\n" + *fault);
  }
  for (const Measurement::Call& call : comparison.calls) traits_.Add(split, call);
  return comparison.whole_failure;
}

bool SplitCheck::Recognizes(const SampleRequest& samples, const Measurement::Call& call) {
  if (runner_.job().skips_check() || !runner_.SplitsBatchesOf(samples.split)) return true;
  const CallTraits::News news = traits_.Add(samples.split, call);
  const int most = news == CallTraits::News::kOfALoss ? kMostChecksOfLosses : kMostChecksOfMetrics;
  if (news == CallTraits::News::kNone || ++checks_[news] > most) return true;
  unchecked_.push_back(samples);
  return false;
}

// The samples are split among themselves, and some are set beside others, since what is new may be
// that they all lack something.
void SplitCheck::CatchUp() {
  for (const SampleRequest& samples : std::exchange(unchecked_, {})) {
    std::vector<Trial> trials;
    const int64_t half = std::max<int64_t>(batch_size_ / 2, 1);
    const SampleRequest some = Slice(samples, 0, std::min(SizeOf(samples), half));
    const auto add_beside = [&](const SampleRequest& partner, bool with_gradients) {
      // A step may tell its samples apart by their names.
      const SampleRequest others = Without(partner, some);
      if (SizeOf(others) > 0) {
        trials.push_back({Join({some, others}), {{some, others}}, with_gradients});
      }
    };
    if (SizeOf(samples) > 1) trials.push_back({samples, {CutUnevenly(samples)}});
    if (samples.split == Split::kTrain) {
      add_beside(runner_.TrialRequestNear(upcoming_), /*with_gradients=*/true);
    }
    // Samples that may have been trained on get no second backward, which a hook would see.
    for (const SampleRequest& partner : PickBatches(runner_, samples.split, 2, half)) {
      add_beside(partner, /*with_gradients=*/false);
    }
    // A rare term may have been seen only on the samples that were last checked.
    const auto earlier = last_checked_.find(samples.split);
    if (earlier != last_checked_.end()) add_beside(earlier->second, /*with_gradients=*/false);
    last_checked_[samples.split] = some;
    last_line_ = absl::Now();
    Judge(trials).IgnoreError();
  }
}

absl::Status SplitCheck::Explain(const absl::Status& failure) {
  const std::optional<SampleRequest> samples = runner_.TakeFailedSamples();
  if (!samples || !absl::IsUnknown(failure) || runner_.job().skips_check() ||
      !runner_.SplitsBatchesOf(samples->split) || SizeOf(*samples) >= runner_.job().batch_size()) {
    return failure;
  }
  Probe probe(runner_, Workload::Mode::kTrain);
  if (probe.Gradients({*samples}).status.ok()) return failure;
  const int64_t rest = runner_.job().batch_size() - SizeOf(*samples);
  for (const SampleRequest& more : {*samples, SamplesAt(runner_, samples->split, 0, rest)}) {
    const SampleRequest joined = Join({*samples, more});
    if (!probe.Gradients({joined}).status.ok()) continue;
    return BadInput("the step fails on a part of a batch, but not on more samples.\n",
                    ExplainFailure(probe, joined, SizeOf(*samples)).text, "\n", failure.message());
  }
  return failure;
}

}  // namespace gradsum
