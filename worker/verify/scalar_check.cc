#include "worker/verify/scalar_check.h"

#include <algorithm>

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <c10/core/GradMode.h>

#include "common/base/input_error.h"
#include "worker/verify/cause.h"
#include "worker/verify/randomness.h"
#include "worker/verify/scalar_trial.h"
#include "worker/verify/weighted_mean.h"

namespace gradsum {
namespace {

constexpr int64_t kSets = 4;
constexpr int64_t kSamplesInSet = 4;

// Leaves gradients off, which saves memory, unless the step takes some itself.
Measurement EnterMode(Workload& workload, Workload::Mode mode, Probe& probe,
                      const SampleRequest& samples) {
  workload.SetMode(mode);
  c10::GradMode::set_enabled(false);
  if (Measurement measured = probe.Calibrate(samples); measured.status.ok()) return measured;
  c10::GradMode::set_enabled(true);
  return probe.Calibrate(samples);
}

// Eval mode comes first, as a step in training mode may change state that the task keeps. Training
// mode is for the losses that eval mode doesn't give, or gives differently.
absl::StatusOr<Findings> TryBothModes(Workload& workload, Probe& probe,
                                      const std::vector<SampleRequest>& sets,
                                      const OnDifference& on_difference) {
  const c10::NoGradGuard restore_grad_mode;
  Findings findings;
  const Measurement evaluating = EnterMode(workload, Workload::Mode::kEval, probe, sets[0]);
  if (evaluating.status.ok()) findings = TryScalarLosses(probe, sets, {}, on_difference);

  const Measurement training =
      EnterMode(workload, Workload::Mode::kTrainWithoutDropout, probe, sets[0]);
  if (!training.status.ok()) {
    if (evaluating.sum.losses().empty()) return training.status;
    return findings;
  }
  const NameSet changed = ChangedLosses(evaluating, training, probe.tolerance());
  NameSet settled;
  for (const auto& [name, finding] : findings) {
    if (finding == Finding::kDiffers || !changed.contains(name)) settled.insert(name);
  }
  if (std::ranges::includes(settled, training.scalar_losses)) return findings;
  for (const auto& [name, finding] : TryScalarLosses(probe, sets, settled, on_difference)) {
    findings[name] = finding;
  }
  return findings;
}

// Null if it was judged.
const char* WhyUnjudged(Finding finding) {
  switch (finding) {
    case Finding::kFailsApart:
      return "the step fails on one or two samples";
    case Finding::kNotFinite:
      return "it is not finite on the samples tried";
    case Finding::kZero:
      return "it is 0 on the samples tried";
    case Finding::kAlike:
      return "the samples' values are too close to tell one mean of them from another";
    case Finding::kRandom:
      return "it is random, or changes from call to call";
    default:
      return nullptr;
  }
}

std::string DescribeDifference(const Difference& loss) {
  return absl::StrFormat(
      "splitting a batch changes the loss \"%s\": it is %.7g on %d samples together and %.7g on "
      "the same samples apart. A loss given as one number is taken for a mean over the samples; "
      "for any other, return gradsum.Mean(total, count).\n",
      loss.name, loss.whole, SizeOf(Join(loss.parts)), loss.split);
}

std::vector<std::string> DescribeUnjudged(const absl::StatusOr<Findings>& findings) {
  if (!findings.ok()) {
    return {
        absl::StrCat("no loss could be checked for a hidden divisor. Unless it is a mean over the "
                     "samples, return each as gradsum.Mean(total, count). The step fails on ",
                     findings.status().message())};
  }
  std::vector<std::string> warnings;
  for (const auto& [name, finding] : *findings) {
    const char* why = WhyUnjudged(finding);
    if (why == nullptr) continue;
    warnings.push_back(absl::StrFormat(
        "the loss \"%s\" could not be checked for a hidden divisor: %s. It is taken for a mean "
        "over the samples; if it is another, as with ignore_index, class weights or a mask, the "
        "result depends on the devices. Say which by returning \"%s\": gradsum.Mean(total, count), "
        "with its sum and what that is divided by",
        name, why, name));
  }
  return warnings;
}

}  // namespace

std::vector<std::string> CheckScalarLosses(Workload& workload, const v1::Job& job,
                                           c10::Device device, int64_t pass_size) {
  const int64_t size =
      pass_size > 0 ? std::clamp<int64_t>(pass_size, 2, kSamplesInSet) : kSamplesInSet;
  const std::vector<SampleRequest> sets =
      PickBatches(job, workload.Describe(Split::kTrain).size, kSets, size);
  if (sets.empty() || SizeOf(sets[0]) < 2) return {};
  Probe probe(workload, job, device);
  if (job.group_size() == 0) {
    const auto stop = [&](const Difference& loss, const Tolerance& tolerance) {
      throw InputError(DescribeDifference(loss) +
                       ExplainLoss(probe, loss.parts, loss.name, tolerance));
    };
    return DescribeUnjudged(TryBothModes(workload, probe, sets, stop));
  }

  // Any devices make the same calls, so all that can be wrong is a mean that the user didn't
  // intend.
  std::vector<std::string> warnings;
  const auto warn = [&](const Difference& loss, const Tolerance& tolerance) {
    if (!IsWeightedMean(probe, Join(loss.parts), loss.name, tolerance)) return;
    warnings.push_back(absl::StrFormat(
        "the loss \"%s\" has a hidden divisor, so it is the mean of the groups' values, not the "
        "whole batch's value. That is the same on any devices. To divide by the whole batch's "
        "count, return \"%s\": gradsum.Mean(total, count)",
        loss.name, loss.name));
  };
  TryBothModes(workload, probe, sets, warn).IgnoreError();
  return warnings;
}

}  // namespace gradsum
