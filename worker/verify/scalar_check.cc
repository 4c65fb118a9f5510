#include "worker/verify/scalar_check.h"

#include <absl/strings/str_format.h>
#include <c10/core/GradMode.h>

#include "common/base/input_error.h"
#include "worker/verify/cause.h"
#include "worker/verify/randomness.h"

namespace gradsum {
namespace {

constexpr int64_t kSets = 4;
constexpr int64_t kSamplesInSet = 4;

void CheckSet(Probe& probe, const SampleRequest& samples, const Measurement& whole,
              const Tolerance& tolerance, NameSet& random) {
  const Parts parts = CutEvenly(samples, SizeOf(samples));
  const Measurement split = probe.Losses(parts);
  if (!split.status.ok()) return;
  for (const auto& [name, difference] : LossDifferences(whole, split)) {
    if (difference <= tolerance.loss || !whole.scalar_losses.contains(name)) continue;
    if (!random.contains(name)) random.merge(RandomLosses(probe, parts, tolerance));
    if (random.contains(name)) continue;
    throw InputError(absl::StrFormat(
        "splitting a batch changes the loss \"%s\": it is %.7g on %d samples together and %.7g on "
        "the same samples apart. A loss given as one number is taken for a mean over the samples; "
        "for any other, return gradsum.Mean(total, count).\n%s",
        name, whole.Value(name), SizeOf(samples), split.Value(name),
        ExplainLoss(probe, parts, name, tolerance)));
  }
}

}  // namespace

std::vector<std::string> CheckScalarLosses(Workload& workload, const v1::Job& job,
                                           c10::Device /*device*/) {
  const c10::NoGradGuard no_grad;
  workload.SetMode(Workload::Mode::kEval);
  Probe probe(workload);
  NameSet random;
  const int64_t dataset_size = workload.Describe(Split::kTrain).size;
  for (const SampleRequest& samples : PickBatches(job, dataset_size, kSets, kSamplesInSet)) {
    if (SizeOf(samples) < 2) break;
    Measurement whole;
    const Tolerance tolerance = WatchPrecision([&] { whole = probe.Losses({samples}); });
    if (!whole.status.ok() || whole.scalar_losses == random) break;
    CheckSet(probe, samples, whole, tolerance, random);
  }
  return {};
}

}  // namespace gradsum
