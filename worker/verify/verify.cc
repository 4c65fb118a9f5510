#include "worker/verify/verify.h"

#include <algorithm>

#include <ATen/Context.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "common/base/input_error.h"
#include "common/base/text.h"
#include "common/tensor/guard.h"
#include "worker/verify/cause.h"
#include "worker/verify/comparison.h"
#include "worker/verify/table.h"

namespace gradsum {
namespace {

using Mode = Workload::Mode;

constexpr int64_t kBatches = 3;
constexpr int64_t kPreferredSize = 32;

struct Trial {
  std::vector<SampleRequest> batches;
  Tolerance tolerance;
};

// Small batches are quicker, but a task may run only on the size that training gives it.
Trial ChooseBatches(Probe& probe, const v1::Job& job, int64_t dataset_size) {
  absl::Status status;
  for (const int64_t size : {kPreferredSize, job.batch_size(), job.group_size()}) {
    if (size == 0) break;
    Trial trial = {.batches = PickBatches(job, dataset_size, kBatches, size)};
    trial.tolerance = WatchPrecision([&] { status = probe.Losses({trial.batches[0]}).status; });
    if (status.ok()) return trial;
  }
  ThrowIfError(status);
  return {};
}

std::string DescribeSplit(const Parts& parts) {
  if (parts.size() == 2) return absl::StrCat("as ", SizeOf(parts[0]), " + ", SizeOf(parts[1]));
  return SizeOf(parts[0]) == 1 ? "one by one" : absl::StrCat("in ", parts.size(), " groups");
}

std::string DescribeFirstFault(Probe& probe, const Comparison& comparison,
                               const Tolerance& tolerance) {
  if (const Measurement& failure = comparison.failure; !failure.status.ok()) {
    std::string error =
        absl::StrCat("The step fails when a batch is run ", DescribeSplit(comparison.failed_parts),
                     ": ", failure.status.message());
    if (failure.failed_size == 0) return error;
    return absl::StrCat(error, "\n",
                        ExplainFailure(probe, Join(comparison.failed_parts), failure.failed_size));
  }
  if (const Difference* loss = FirstBeyondRounding(comparison.losses)) {
    return absl::StrFormat("First difference: loss \"%s\" is %.7g whole and %.7g when run %s.\n%s",
                           loss->name, loss->whole, loss->split, DescribeSplit(loss->parts),
                           ExplainLoss(probe, loss->parts, loss->name, tolerance));
  }
  if (const Difference* gradient = FirstBeyondRounding(comparison.gradients)) {
    return absl::StrFormat(
        "First difference: the gradient of \"%s\" is off by %.2g of its norm when run %s.\n%s",
        gradient->name, gradient->largest, DescribeSplit(gradient->parts),
        ExplainGradient(probe, gradient->parts, tolerance));
  }
  return absl::StrCat("First difference: ", comparison.counts.message(),
                      "\nFix: make counts return what step does, or remove it.");
}

std::string DescribeAgreement(const Comparison& comparison) {
  std::vector<std::string> unjudged;
  for (const Difference& loss : comparison.losses) {
    if (!loss.random && loss.largest >= 0) continue;
    unjudged.push_back(absl::StrCat("loss \"", loss.name, "\" could not be judged: it ",
                                    loss.random ? "stays random" : "is not finite"));
  }
  const bool judged_a_loss = unjudged.size() < comparison.losses.size();
  const int64_t gradients = std::ranges::count_if(
      comparison.gradients, [](const auto& one) { return one.random || one.largest < 0; });
  if (judged_a_loss && gradients > 0) {
    unjudged.push_back(Counted(gradients, "gradient") + " could not be judged");
  }
  if (unjudged.empty()) return "Splitting the batch changes no loss and no gradient.";
  return absl::StrCat(judged_a_loss ? "No difference was found, but " : "Nothing was verified: ",
                      absl::StrJoin(unjudged, "; "), ".");
}

// Eval mode can turn off more randomness, but also the very code at fault, so it comes second.
Comparison CompareInBestMode(Workload& workload, Probe& probe, const Trial& trial,
                             int64_t group_size, std::ostream& report) {
  Comparison training = Compare(probe, trial.batches, group_size, trial.tolerance);
  if (!training.Agrees() || training.RandomCount() == 0) return training;

  workload.SetMode(Mode::kEval);
  Comparison evaluating;
  const absl::Status status =
      Guard([&] { evaluating = Compare(probe, trial.batches, group_size, trial.tolerance); });
  if (!status.ok() || evaluating.losses.size() < training.losses.size()) {
    report << "The step is random in training mode, and doesn't give its losses in eval mode.\n";
    return training;
  }
  report << "The step is random in training mode, so this is in eval mode.\n";
  // Task::Counts speaks only for training.
  evaluating.counts = absl::OkStatus();
  return evaluating;
}

}  // namespace

bool VerifySplitting(Workload& workload, const v1::Job& job, c10::Device device,
                     std::ostream& report) {
  const int64_t dataset_size = workload.Describe(Split::kTrain).size;
  if (dataset_size == 0) throw InputError("the task has no training samples");
  // TF32 would round away small differences.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setAllowTF32CuBLAS(false);
  workload.SetMode(Mode::kTrainWithoutDropout);
  Probe probe(workload);

  const Trial trial = ChooseBatches(probe, job, dataset_size);
  const int64_t size = SizeOf(trial.batches[0]);
  if (size == 1) {
    report << "Each call of the step has one sample, so there is nothing to split.\n";
    return true;
  }
  report << "Comparing " << trial.batches.size()
         << (trial.batches.size() == 1 ? " batch" : " batches") << " of " << size
         << " samples whole and split, on " << device << ", with dropout off and BatchNorm fixed.\n"
         << std::flush;
  const Comparison comparison = CompareInBestMode(workload, probe, trial, job.group_size(), report);
  if (comparison.failure.status.ok()) report << FormatTable(comparison);
  if (comparison.Agrees()) {
    report << "\n" << DescribeAgreement(comparison) << "\n";
    return true;
  }
  report << "\n" << DescribeFirstFault(probe, comparison, trial.tolerance) << "\n";
  if (job.group_size() > 0) {
    report << "This job has a group_size, so its result doesn't depend on the devices. It just "
              "isn't that of the whole batch in one call.\n";
  }
  return false;
}

}  // namespace gradsum
