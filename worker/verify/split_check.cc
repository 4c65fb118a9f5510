#include "worker/verify/split_check.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "common/base/input_error.h"
#include "common/base/status.h"
#include "worker/verify/cause.h"
#include "worker/verify/evaluation_trial.h"
#include "worker/verify/verdict.h"

namespace gradsum {
namespace {

constexpr int64_t kMostSamples = 8;
// A task may have a metric for each of a thousand classes.
constexpr int kMostMinorChecks = 8;
constexpr absl::Duration kBetweenLines = absl::Seconds(5);

}  // namespace

void SplitCheck::Start(bool splits, int64_t pass_size, bool fills_memory) {
  if (runner_.job().skips_check() || compared_ || (started_ && !splits)) return;
  batch_size_ = std::clamp<int64_t>(pass_size, fills_memory ? 2 : 4, kMostSamples);
  last_line_ = absl::Now();
  if (splits) {
    on_progress_("checking that splitting a batch doesn't change its result");
    runner_.workload().CheckSeeding(SamplesAt(runner_, Split::kTrain, 0, kMostSamples));
  }
  // With no split, only a reference loss is left to compare.
  if (splits || runner_.workload().HasReferenceLoss())
    CompareBatches(Split::kTrain, pass_size > 2 ? 3 : 2, splits);
  if (!started_) TryEvaluationEarly(runner_, study_, pass_size);
  if (splits) CompareBatches(Split::kEval, 1, splits);
  started_ = true;
  compared_ = splits;
}

void SplitCheck::CompareBatches(Split split, int64_t batches, bool splits) {
  for (; batch_size_ >= 2; batch_size_ /= 2) {
    std::vector<Trial> trials;
    for (const SampleRequest& batch : PickBatches(runner_, split, batches, batch_size_)) {
      Trial& trial = trials.emplace_back(Trial{batch});
      // A step that needs an even number of samples can still take halves.
      if (splits && SizeOf(batch) > 1)
        trial.splits = {trials.size() == 2 ? CutEvenly(batch, 2) : CutUnevenly(batch)};
    }
    if (!absl::IsResourceExhausted(Judge(trials)) || batch_size_ < 4) return;
  }
}

// A call that fails here is left to training, which may never make it.
absl::Status SplitCheck::Judge(const std::vector<Trial>& trials) {
  if (trials.empty()) return absl::OkStatus();
  const Split split = trials[0].whole.split;
  Probe probe(runner_, Workload::Mode::kTrainWithoutDropout);
  const Comparison comparison = Compare(probe, trials, [&](size_t done) {
    if (absl::Now() - last_line_ < kBetweenLines) return on_progress_("");
    last_line_ = absl::Now();
    on_progress_(absl::StrCat("still checking: ", done, " of ", trials.size(),
                              split == Split::kTrain ? " training" : " evaluation",
                              " batches are done"));
  });
  if (const std::optional<std::string> fault = FindWrongResult(probe, comparison)) {
    throw InputError("this task would not train to the one-device result.\n" + *fault);
  }
  for (const Measurement::Call& call : comparison.calls) traits_.Add(split, call);
  return comparison.whole_failure;
}

bool SplitCheck::Recognizes(const SampleRequest& samples, const Measurement::Call& call) {
  if (runner_.job().skips_check()) return true;
  const CallTraits::News news = traits_.Add(samples.split, call);
  if (news == CallTraits::News::kNone ||
      (news == CallTraits::News::kMinor && ++minor_checks_ > kMostMinorChecks))
    return true;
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
    Parts partners = PickBatches(runner_, samples.split, 2, half);
    // A rare term may have been seen on no others.
    const auto earlier = last_checked_.find(samples.split);
    if (earlier != last_checked_.end()) partners.push_back(earlier->second);
    last_checked_[samples.split] = some;
    for (const SampleRequest& partner : partners) {
      // A step may tell its samples apart by their names.
      const SampleRequest others = Without(partner, some);
      if (SizeOf(others) > 0) trials.push_back({Join({some, others}), {{some, others}}});
    }
    if (SizeOf(samples) > 1) trials.push_back({samples, {CutUnevenly(samples)}});
    last_line_ = absl::Now();
    Judge(trials).IgnoreError();
  }
}

absl::Status SplitCheck::Explain(const absl::Status& failure) {
  const std::optional<SampleRequest> samples = runner_.TakeFailedSamples();
  if (!samples || !absl::IsUnknown(failure) || runner_.job().skips_check() ||
      SizeOf(*samples) >= runner_.job().batch_size()) {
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
