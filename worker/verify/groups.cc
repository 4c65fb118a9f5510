#include "worker/verify/groups.h"

#include <algorithm>

#include <absl/strings/str_format.h>

#include "common/base/text.h"
#include "common/step/shares.h"
#include "common/tensor/guard.h"
#include "worker/step/passes.h"
#include "worker/verify/cause.h"
#include "worker/verify/probe.h"

namespace gradsum {
namespace {

// The first and last groups of an epoch's first and last batches, which between them have every
// size.
Parts PickGroups(const v1::Job& job, int64_t dataset_size) {
  const int64_t size = std::min(job.batch_size(), dataset_size);
  const int64_t last = (dataset_size - (job.drop_last() ? size : 1)) / size * size;
  Parts groups;
  for (const int64_t begin : {int64_t{0}, last}) {
    v1::Range batch;
    batch.set_begin(begin);
    batch.set_end(std::min(begin + size, dataset_size));
    const std::vector<v1::Range> passes = PassesOver(InGroups(batch, job.group_size()));
    for (const v1::Range& pass : {passes.front(), passes.back()}) {
      SampleRequest group = RequestFor(job, Split::kTrain, dataset_size, pass);
      if (std::ranges::count(groups, group) == 0) groups.push_back(std::move(group));
    }
  }
  return groups;
}

}  // namespace

absl::Status VerifyGroups(Workload& workload, const v1::Job& job, c10::Device device,
                          std::ostream& report) {
  const Parts groups = PickGroups(job, workload.Describe(Split::kTrain).size);
  report << "This job has a group_size, so any devices make the same calls of the step. Running "
         << Counted(std::ssize(groups), "group") << " in two orders, on " << device << ".\n\n"
         << std::flush;
  workload.SetMode(Workload::Mode::kTrain);
  Probe probe(workload, job, device);
  ThrowIfError(probe.Calibrate(groups[0]).status);
  const Measurement forwards = probe.Gradients(groups, {});
  ThrowIfError(forwards.status);
  const Measurement backwards = probe.Losses({groups.rbegin(), groups.rend()});
  ThrowIfError(backwards.status);

  const std::map<std::string, double> differences = LossDifferences(forwards, backwards);
  for (const auto& [name, difference] : differences) {
    if (difference <= probe.tolerance().loss) continue;
    report << absl::StrFormat(
        "First difference: loss \"%s\" is %.7g in one order and %.7g in the other.\n"
        "Likely cause: the step keeps state between calls, or has a random generator of its own.\n"
        "Fix: keep state in the model's buffers, and draw from the global generators.\n",
        name, forwards.Value(name), backwards.Value(name));
    return absl::AbortedError("this task's result depends on the devices");
  }
  if (const absl::Status counts = probe.CheckAnnouncedCounts(groups, forwards); !counts.ok()) {
    report << ExplainWrongCounts(counts) << "\n";
    return absl::AbortedError("this task's counts are wrong");
  }
  for (const v1::Term& term : forwards.sum.losses()) {
    if (differences.contains(term.name())) continue;
    report << "The loss \"" << term.name() << "\" could not be judged: it is not finite.\n";
    return absl::AbortedError("this task could not be verified");
  }
  report << "The order of the groups changes no loss.\n";
  return absl::OkStatus();
}

}  // namespace gradsum
