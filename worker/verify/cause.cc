#include "worker/verify/cause.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include <absl/strings/str_cat.h>

#include "common/base/text.h"
#include "worker/verify/weighted_mean.h"

namespace gradsum {
namespace {

std::string Advice(const std::string& cause, const std::string& fix) {
  return absl::StrCat("Likely cause: ", cause, "\nFix: ", fix);
}

std::string HiddenDivisor(const std::string& name) {
  return Advice(
      "a hidden divisor. The loss is a mean, but not over the samples, as with ignore_index, class "
      "weights or a mask.",
      absl::StrCat(
          "return its sum and what it is divided by, such as\n  \"", name,
          "\": gradsum.Mean(F.cross_entropy(logits, labels, reduction=\"sum\"), "
          "(labels != -100).sum())\nWith class weights the count is weight[labels].sum()."));
}

std::string Coupling(const std::string& evidence) {
  return Advice(
      absl::StrCat("the loss or the model couples samples. ", evidence),
      "make each sample's loss depend on that sample alone, and use nn.BatchNorm for batch "
      "statistics. If samples must meet, set group_size, so that the same ones meet on any "
      "devices.");
}

bool Near(double a, double b, const Tolerance& tolerance) {
  return std::abs(a - b) <= std::max(1e-3, tolerance.loss) * std::max(std::abs(a), std::abs(b));
}

std::optional<std::string> ExplainCount(const Measurement& whole, const Measurement& split,
                                        const std::string& name, const Tolerance& tolerance) {
  if (whole.scalar_losses.contains(name) || split.scalar_losses.contains(name)) return std::nullopt;
  const double count = whole.Loss(name).count();
  const double added = split.Loss(name).count();
  if (Near(count, added, tolerance)) return std::nullopt;
  if (count > 1 && Near(count * std::ssize(split.calls), added, tolerance)) {
    return Advice(absl::StrCat("a batch size baked into the loss. The count of \"", name, "\" is ",
                               count, " whatever the number of samples."),
                  "count this call's samples, as in gradsum.Mean(total, len(labels)).");
  }
  return Advice(
      absl::StrCat("the count of \"", name, "\" is no sum over samples. It is ", count,
                   " for the whole batch, and the parts' add up to ", added, "."),
      "give the plain sum as the count. In place of clamp, max or + 1e-4, use Mean's floor= or "
      "eps=, which apply once to the whole batch. If it counts padding, count a mask instead.");
}

// Taking each sample twice doubles any sum over samples.
std::optional<std::string> ExplainByDoubling(Probe& probe, const SampleRequest& batch,
                                             const std::string& name, const Tolerance& tolerance) {
  const SampleRequest half = CutEvenly(batch, 2)[0];
  const v1::Term once = probe.Losses({half}).Loss(name);
  const v1::Term twice = probe.Losses({Join({half, half})}).Loss(name);
  const double growth = twice.total() / once.total();
  if (!std::isfinite(growth)) return std::nullopt;
  if (Near(growth, 4, tolerance) && !once.is_sum()) {
    return Advice(
        "a batch size baked into the loss. Taking each sample twice doubles its value, so it is "
        "divided by a constant, or is a sum.",
        absl::StrCat("write \"", name,
                     "\": gradsum.Mean(total, len(labels)), or gradsum.Sum(total) "
                     "if a sum is meant."));
  }
  if (Near(growth, 1, tolerance)) {
    return Advice(
        "a hidden divisor. The total stays the same when each sample is taken twice, so it is "
        "already a mean, or doesn't depend on the samples.",
        "give a sum over this call's samples as the total, as with reduction=\"sum\". Return a "
        "penalty on the weights as a plain scalar.");
  }
  return std::nullopt;
}

// As with a last layer that starts at zero: then any weighted mean has the same value.
bool SamplesHaveOneValue(Probe& probe, const SampleRequest& batch, const std::string& name,
                         const Tolerance& tolerance) {
  const double value = probe.Losses({batch}).Value(name);
  return value != 0 && std::ranges::all_of(CutEvenly(batch, SizeOf(batch)), [&](const auto& one) {
           return Near(probe.Losses({one}).Value(name), value, tolerance);
         });
}

}  // namespace

std::string ExplainLoss(Probe& probe, const Parts& parts, const std::string& name,
                        const Tolerance& tolerance) {
  const SampleRequest batch = Join(parts);
  const Measurement whole = probe.Losses({batch});
  if (auto advice = ExplainCount(whole, probe.Losses(parts), name, tolerance)) return *advice;
  if (auto advice = ExplainByDoubling(probe, batch, name, tolerance)) return *advice;
  if (IsWeightedMean(probe, batch, name, tolerance)) return HiddenDivisor(name);
  std::string advice = Coupling(
      "A sample's loss depends on the others, as with a contrastive or Dice loss, batch statistics "
      "by hand, or padding that is not masked.");
  if (whole.scalar_losses.contains(name)) {
    advice +=
        "\nIf it only adds up several means, return each as its own gradsum.Mean(total, count).";
  }
  return advice;
}

std::string ExplainGradient(Probe& probe, const Parts& parts, const Tolerance& tolerance) {
  const SampleRequest batch = Join(parts);
  const Measurement whole = probe.Losses({batch});
  const Measurement split = probe.Losses(parts);
  for (const v1::Term& term : whole.sum.losses()) {
    if (auto advice = ExplainCount(whole, split, term.name(), tolerance)) return *advice;
  }
  for (const std::string& name : whole.scalar_losses) {
    if (SamplesHaveOneValue(probe, batch, name, tolerance)) return HiddenDivisor(name);
  }
  return Coupling(
      "The losses agree, so it happens in backward: look for a detached batch statistic, or a hook "
      "that rescales or clips gradients.");
}

std::string ExplainFailure(Probe& probe, const SampleRequest& batch, int64_t failed_size) {
  const int64_t size = SizeOf(batch);
  if (failed_size == 1 && size > 2 && probe.Losses({Slice(batch, 0, size - 1)}).status.ok()) {
    return Advice("a batch size baked into the model or the step: it can't take a single sample.",
                  "give squeeze() the dimension to drop, and allow for a call with no targets.");
  }
  return Advice(absl::StrCat("a batch size baked into the model or the step. It runs on ",
                             Counted(size, "sample"), " but not on ", failed_size, "."),
                "take sizes from the input, as in x.view(len(x), -1).");
}

std::string ExplainWrongCounts(const absl::Status& error) {
  return absl::StrCat("First difference: ", error.message(),
                      "\nFix: make counts return what step does, or remove it.");
}

}  // namespace gradsum
