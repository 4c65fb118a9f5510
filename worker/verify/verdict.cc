#include "worker/verify/verdict.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "worker/verify/cause.h"

namespace gradsum {
namespace {

// With a group_size, many terms may differ on purpose, and each takes a dozen calls to explain.
constexpr int kMostExplained = 8;

std::string DescribeReference(const Difference& reference) {
  return absl::StrFormat(
      "First difference: the step's loss is %.7g where the task's reference_loss is %.7g%s.\n"
      "Fix: give each term the total, count and weight that it has in the original loss.",
      reference.split, reference.whole,
      LossDifference(reference.split, reference.whole) < Tolerance().loss
          ? ", with another gradient"
          : "");
}

bool IsCalledPerSample(Probe& probe, const SampleRequest& samples) {
  const auto layers = [&](const SampleRequest& on) {
    const Measurement measured = probe.Terms({on});
    return measured.calls.empty() ? 0 : measured.calls[0].norm_layers.size();
  };
  const size_t once = layers(samples);
  return once > 0 && layers(Join({samples, samples})) > once;
}

// Such as "as 3 + 5".
std::string DescribeSplit(const Parts& parts) {
  if (parts.size() == 2) return absl::StrCat("as ", SizeOf(parts[0]), " + ", SizeOf(parts[1]));
  return SizeOf(parts[0]) == 1 ? "one by one" : absl::StrCat("in ", parts.size(), " groups");
}

}  // namespace

std::optional<std::string> FindWrongResult(Probe& probe, const Comparison& comparison) {
  const bool in_groups = probe.runner().job().group_size() > 0;
  if (comparison.unrepeatable) {
    return absl::StrCat(
        "First difference: ", comparison.unrepeatable->Label(),
        " has two values in two calls on the same samples.\nLikely cause: ",
        comparison.own_generator.empty()
            ? "the step keeps state in a global variable, or has a random generator of its own"
            : "the step has a random generator of its own, in the attribute \"" +
                  comparison.own_generator + '"',
        ".\nFix: keep state in the model, and draw from the global generators of torch, NumPy or "
        "random.");
  }
  bool samples_meet = false;
  int explained = 0;
  for (const auto& [name, term] : comparison.terms) {
    if (!term.beyond_rounding || ++explained > kMostExplained) continue;
    const Cause cause = ExplainTerm(probe, term.parts, name);
    if (in_groups && cause.suits_groups) {
      samples_meet = samples_meet || !name.is_metric;
      continue;
    }
    return absl::StrFormat("First difference: %s%s is %.7g whole and %.7g when run %s.\n%s",
                           term.parts[0].split == Split::kEval ? "in evaluation, " : "",
                           name.Label(), term.whole, term.split, DescribeSplit(term.parts),
                           cause.text);
  }
  for (const auto& [name, gradient] : comparison.gradients) {
    if (!gradient.beyond_rounding || samples_meet) continue;
    const Cause cause = ExplainGradient(probe, gradient.parts);
    if (in_groups && cause.suits_groups) break;
    return absl::StrFormat(
        "First difference: the gradient of \"%s\" is off by %.2g of its norm when run %s.\n%s",
        name, gradient.largest, DescribeSplit(gradient.parts), cause.text);
  }
  if (comparison.reference && comparison.reference->beyond_rounding) {
    return DescribeReference(*comparison.reference);
  }
  if (const auto& other = comparison.other_layers; other && !in_groups &&
                                                   other->first[0].split == Split::kTrain &&
                                                   IsCalledPerSample(probe, Join(other->first))) {
    return "First difference: the step calls BatchNorm " + other->second +
           " in a loop over its samples, so the devices' calls would be mixed with each other.\n"
           "Fix: call it once on all samples, or set group_size in the job.";
  }
  return std::nullopt;
}

std::optional<std::string> FindPossibleStop(Probe& probe, const Comparison& comparison) {
  if (const auto& failure = comparison.split_failure) {
    return absl::StrCat(
        "The step fails when a batch is run ", DescribeSplit(failure->parts), ": ",
        failure->measured.status.message(), "\n",
        ExplainFailure(probe, Join(failure->parts), failure->measured.failed_size).text);
  }
  if (const auto& other = comparison.other_layers;
      other && other->first[0].split == Split::kTrain) {
    return absl::StrCat(
        "First difference: when a batch is run ", DescribeSplit(other->first),
        ", not all parts call BatchNorm ", other->second,
        ". Statistics over the whole batch need every device to call the same layers.\n"
        "Fix: call it also where there is nothing to give it, or set group_size in the job.");
  }
  return std::nullopt;
}

}  // namespace gradsum
