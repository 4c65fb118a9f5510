#include "worker/verify/weighted_mean.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gradsum {
namespace {

constexpr int64_t kMostPairs = 6;

// NaN where the step has nothing to average.
double ValueOn(Probe& probe, const Parts& together, const TermName& name) {
  const Measurement measured = probe.Terms({Join(together)});
  return measured.TermOf(name).name().empty() ? std::numeric_limits<double>::quiet_NaN()
                                              : measured.Value(name);
}

bool MixesLikeMean(Probe& probe, const SampleRequest& a, const SampleRequest& b,
                   const TermName& name) {
  const Tolerance& tolerance = probe.tolerance();
  const double of_a = ValueOn(probe, {a}, name);
  const double of_b = ValueOn(probe, {b}, name);
  const double of_both = ValueOn(probe, {a, b}, name);
  const auto near = [&](double x, double y) { return LossDifference(x, y) <= tolerance.loss; };
  if (std::isnan(of_a) && std::isnan(of_b)) return std::isnan(of_both);
  if (std::isnan(of_a)) return near(of_both, of_b);
  if (std::isnan(of_b)) return near(of_both, of_a);
  if (near(of_a, of_b)) return near(of_both, of_a);

  // Leaves room for an epsilon in the divisor.
  const double slack = 0.02 + tolerance.loss / LossDifference(of_a, of_b);
  const auto weight_of_a = [&](double value) { return (value - of_b) / (of_a - of_b); };
  const double weight = weight_of_a(of_both);
  const double weight_twice = weight_of_a(ValueOn(probe, {a, a, b}, name));
  return weight > -slack && weight < 1 + slack &&
         std::abs(weight_twice - 2 * weight / (1 + weight)) < slack;
}

}  // namespace

bool IsWeightedMean(Probe& probe, const SampleRequest& batch, const TermName& name) {
  // Thirds, so that no call is much larger than the batch.
  const Parts large = CutEvenly(batch, std::min<int64_t>(3, SizeOf(batch)));
  if (!MixesLikeMean(probe, large[0], large[0], name) ||
      !MixesLikeMean(probe, large[0], large[1], name)) {
    return false;
  }
  const Parts singles = CutEvenly(batch, SizeOf(batch));
  for (int64_t i = 0; i + 1 < SizeOf(batch) && i < kMostPairs; ++i) {
    if (!MixesLikeMean(probe, singles[i], singles[i + 1], name)) return false;
  }
  return true;
}

// If the divisor has no gradient, the gradients of two parts mix as their values do.
bool DivisorHasGradient(Probe& probe, const SampleRequest& batch, const TermName& name) {
  if (name.is_metric || batch.split == Split::kEval) return false;
  const ProbeOptions only = {.only_loss = name.name};
  const Parts halves = CutEvenly(batch, 2);
  Measurement mixed = probe.Gradients({halves[0]}, only);
  const Measurement second = probe.Gradients({halves[1]}, only);
  const Measurement both = probe.Gradients({batch}, only);
  const double weight =
      (both.Value(name) - second.Value(name)) / (mixed.Value(name) - second.Value(name));
  if (!std::isfinite(weight) ||
      LossDifference(mixed.Value(name), second.Value(name)) < 10 * probe.tolerance().loss) {
    return false;
  }
  for (size_t i = 0; i < mixed.gradients.size(); ++i) {
    at::Tensor& gradient = mixed.gradients[i];
    if (gradient.defined()) gradient = gradient.mul(weight);
    if (!second.gradients[i].defined()) continue;
    const at::Tensor rest = second.gradients[i].mul(1 - weight);
    gradient = gradient.defined() ? gradient.add(rest) : rest;
  }
  return GradientDifference(both, mixed) > probe.tolerance().gradient;
}

}  // namespace gradsum
