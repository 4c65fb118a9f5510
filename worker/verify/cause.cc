#include "worker/verify/cause.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include <absl/strings/str_cat.h>

#include "common/base/text.h"
#include "common/protocol/tally.h"
#include "worker/verify/weighted_mean.h"

namespace gradsum {
namespace {

constexpr char kHowToGather[] =
    "have step gather what each sample gives, and compute the loss from the whole batch's:\n"
    "    def step(self, model, batch):\n"
    "        return gradsum.Output(gather={\"out\": model(batch[0]), \"labels\": batch[1]})\n"
    "    def batch_loss(self, model, gathered):\n"
    "        return your_loss(gathered[\"out\"], gathered[\"labels\"])\n";

Cause Advice(const std::string& cause, const std::string& fix, bool suits_groups = false) {
  return {absl::StrCat("Likely cause: ", cause, "\nFix: ", fix), suits_groups};
}

Cause HiddenDivisor(const TermName& name) {
  return Advice(
      "a hidden divisor. It is a mean, but not over the samples, as with a mask or a count of "
      "objects.",
      absl::StrCat(
          "say what it is divided by, as in \"", name.name,
          "\": gradsum.Mean.of(value, mask.sum()). If the divisor is max(count, 1), add floor=1. "
          "If it adds up several means, return each as a term of its own in Output(losses=...)."));
}

Cause CannotBeCollected() {
  return Advice(
      "the devices' values don't add up to the whole batch's. A float must be a mean over the "
      "samples or one of torch's mean losses, an integer must be a sum, and a tensor or a list "
      "must have its samples along the first dimension.",
      "wrap a float that is a sum in gradsum.Sum, wrap another mean in gradsum.Mean.of, and make "
      "a constant a float. Give a torchmetrics object each sample's values, not their sum or "
      "maximum. For any other figure, use a torchmetrics object, or collect what the figure is "
      "made of and compute it in a hook. In a LightningModule, return those values from "
      "training_step in a dict, and log the figure in on_train_batch_end.");
}

Cause Coupling(const TermName& name) {
  if (name.is_metric) {
    return Advice(
        "the metric is no mean over samples, as a root, a maximum or a ratio of counts is not.",
        "return one value for each sample, or a gradsum.Mean(total, count). For any other figure, "
        "use a torchmetrics object, or return Output(predictions=...) and compute it in evaluate.",
        /*suits_groups=*/true);
  }
  return Advice(
      "the loss or the model couples samples. A sample's loss depends on the others, as with a "
      "contrastive or Dice loss, mixup, a root or clamp of a mean, or batch statistics by hand.",
      absl::StrCat(
          kHowToGather,
          "Use nn.BatchNorm for batch statistics. If samples must meet before or inside the model, "
          "set group_size, so that the same ones meet on any devices. If the loss only adds up "
          "means "
          "with divisors of their own, return each as a gradsum.Mean."),
      /*suits_groups=*/true);
}

// Every part runs the whole-batch loss on the same values, so all should get the same result.
std::optional<Cause> ExplainUnequalBatchLosses(const Measurement& split,
                                               const Tolerance& tolerance) {
  for (const TermName& name : split.batch_terms) {
    const auto value_in = [&](const Measurement::Call& call) {
      return Measurement{.sum = call.report}.Value(name);
    };
    const auto differs = [&](const Measurement::Call& call) {
      return std::isfinite(value_in(split.calls[0])) &&
             LossDifference(value_in(split.calls[0]), value_in(call)) > tolerance.loss;
    };
    if (split.TermOf(name).is_sum() || std::ranges::none_of(split.calls, differs)) continue;
    return Advice(
        "batch_loss reads something that step has left in the model or the task, which holds only "
        "one device's samples.",
        "return it from step in Output(gather=...), and take it from `gathered`.");
  }
  return std::nullopt;
}

Cause CouplingBeforeGather() {
  return Advice(
      "what step gathers for a sample depends on the other samples in its call, as a matrix of "
      "similarities or a mean that is subtracted does.",
      "gather what each sample gives by itself, and move the rest to batch_loss. If samples must "
      "meet before or inside the model, set group_size.",
      /*suits_groups=*/true);
}

Cause Padding() {
  return Advice(
      "padding. A sample's result depends on the largest one in its call, as when images are "
      "padded "
      "to the share's largest image, or when padded positions are not masked.",
      "pad all samples to one fixed size in the dataset, or mask the padding. Or set group_size, "
      "so "
      "that the same samples are padded together on any devices.",
      /*suits_groups=*/true);
}

bool Near(double a, double b, const Tolerance& tolerance) {
  return std::abs(a - b) <= std::max(1e-3, tolerance.loss) * std::max(std::abs(a), std::abs(b));
}

std::optional<Cause> ExplainCount(const Measurement& whole, const Measurement& split,
                                  const TermName& name, const Tolerance& tolerance) {
  if (whole.scalars.contains(name) || split.scalars.contains(name) || whole.TermOf(name).is_sum()) {
    return std::nullopt;
  }
  const double count = whole.TermOf(name).count();
  const double added = split.TermOf(name).count();
  if (Near(count, added, tolerance)) {
    const auto has_no_count = [&](const Measurement::Call& call) {
      const auto terms = TermsOf(call.report);
      return terms.contains(name) && terms.at(name)->count() == 0 &&
             (terms.at(name)->total() == 0 || std::isnan(terms.at(name)->total()));
    };
    const bool lost = std::isnan(split.Value(name)) || whole.TermOf(name).floor() > 0 ||
                      whole.TermOf(name).eps() > 0;
    if (!lost || std::ranges::none_of(split.calls, has_no_count)) return std::nullopt;
    return Advice(
        "a call whose count is 0 loses its total, as when a mean is multiplied by its count again.",
        "give the sum itself as the total, or return gradsum.Mean.of(mean, count) with the floor "
        "or "
        "eps that the mean was divided with.");
  }
  if (count > 1 && Near(count * std::ssize(split.calls), added, tolerance)) {
    return Advice(absl::StrCat("a batch size baked into the loss. The count of \"", name.name,
                               "\" is ", count, " whatever the number of samples."),
                  "count this call's samples, as in gradsum.Mean(total, len(labels)).");
  }
  // Pairs of samples and padded positions are fewer in the parts.
  return Advice(
      absl::StrCat("the count of \"", name.name, "\" is no sum over samples. It is ", count,
                   " for the whole batch, and the parts' add up to ", added, "."),
      "give the plain sum as the count. In place of clamp, max or + 1e-4, use Mean's floor= or "
      "eps=, which apply once to the whole batch. If it counts padding, count a mask instead.",
      /*suits_groups=*/added < count);
}

// Taking each sample twice doubles any sum over samples.
std::optional<Cause> ExplainByRepeating(Probe& probe, const SampleRequest& batch,
                                        const TermName& name) {
  const auto total_on = [&](const Parts& together) {
    return probe.Terms({Join(together)}).TermOf(name);
  };
  const auto near = [&](double a, double b) { return Near(a, b, probe.tolerance()); };
  for (const SampleRequest& half : CutEvenly(batch, 2)) {
    const v1::Term once = total_on({half});
    const double growth = total_on({half, half}).total() / once.total();
    if (!std::isfinite(growth)) continue;
    if (near(growth, 4) && !once.is_sum() &&
        near(total_on({half, half, half}).total(), 9 * once.total())) {
      return Advice(
          "a batch size baked into the loss. Taking each sample twice doubles its value, so it is "
          "divided by a constant, or is a sum.",
          absl::StrCat(
              "write \"", name.name,
              "\": gradsum.Mean(total, len(labels)), or gradsum.Sum(total) if a sum is meant."));
    }
    if (!near(growth, 1)) break;
    return Advice(
        "the total is already a mean, or doesn't depend on the samples. It stays the same when "
        "each "
        "sample is taken twice.",
        "give a sum over this call's samples as the total, or return gradsum.Mean.of(mean, count). "
        "Return a penalty on the weights as a plain scalar.");
  }
  return std::nullopt;
}

// With all samples added to each part, every call has the same largest sample. That removes a
// difference due to padding, but only dilutes a difference of another kind.
template <typename Gap>
bool IsDueToPadding(Probe& probe, const Parts& parts, const Gap& gap) {
  const SampleRequest all = Join(parts);
  const std::vector<int64_t> padded = probe.InputShape(all);
  const auto has_that_shape = [&](const SampleRequest& part) {
    return probe.InputShape(part) == padded;
  };
  if (std::ranges::all_of(parts, has_that_shape)) return false;
  const Parts two = parts.size() == 2 ? parts : CutEvenly(all, 2);
  const double before = gap(two);
  return std::isfinite(before) && gap({Join({two[0], all}), Join({two[1], all})}) < before / 100;
}

// A curved function of a mean, such as its root, mixes nearly as a mean over the samples does.
bool WeighsPartsOtherwise(const Measurement& whole, const Measurement& split,
                          const TermName& name) {
  double least = whole.Value(name);
  double most = least;
  for (const Measurement::Call& call : split.calls) {
    const double value = Measurement{.sum = call.report}.Value(name);
    least = std::fmin(least, value);
    most = std::fmax(most, value);
  }
  return std::abs(whole.Value(name) - split.Value(name)) > 0.015 * (most - least);
}

// Whether the step divides by a whole number that adds up over the parts, other than the number of
// samples or a count that some term declares. This shows even in a sum of several means.
bool DividesByACount(const Measurement& whole, const Measurement& split) {
  if (whole.calls.empty() || split.calls.empty()) return false;
  const std::vector<double>& divisors = whole.calls[0].other_divisors;
  const auto same = [](double a, double b) { return std::abs(a - b) < 1e-3; };
  for (size_t i = 0; i < divisors.size(); ++i) {
    const double count = std::round(divisors[i]);
    const auto declares_it = [&](const auto& term) {
      return !whole.scalars.contains(term.first) && same(term.second->count(), count);
    };
    if (!same(divisors[i], count) || std::ranges::any_of(TermsOf(whole.sum), declares_it)) continue;
    double added = 0;
    // A 1 may be a 0 that was clamped.
    double ones = 0;
    bool follows_samples = true;
    for (const Measurement::Call& call : split.calls) {
      if (call.other_divisors.size() != divisors.size()) return false;
      const double part = std::round(call.other_divisors[i]);
      added += part;
      ones += part == 1 ? 1 : 0;
      follows_samples &= same(part * static_cast<double>(whole.calls[0].report.samples()),
                              count * static_cast<double>(call.report.samples()));
    }
    if (!follows_samples && count <= added && count >= added - (count > 1 ? ones : 0)) return true;
  }
  return false;
}

// Whether one of torch's losses counts in some calls and not in others, or with another sign.
bool BendsAMean(const Measurement& whole, const Measurement& split, const TermName& name) {
  const v1::Term all = whole.TermOf(name);
  const auto sign = [](double value) { return (value > 0) - (value < 0); };
  for (const Measurement::Call& call : split.calls) {
    const v1::Term term = Measurement{.sum = call.report}.TermOf(name);
    for (const auto& [key, part] : term.parts()) {
      if (part != 0 && all.parts().contains(key) && sign(part) != sign(all.parts().at(key))) {
        return true;
      }
    }
  }
  return false;
}

// A mean of nothing stays NaN when each sample is taken twice, and one sample's deviation doesn't.
bool HasEmptyMean(Probe& probe, const Parts& parts, const TermName& name) {
  return std::ranges::any_of(parts, [&](const SampleRequest& part) {
    return SizeOf(part) > 1 ? std::isnan(probe.Terms({part}).Value(name))
                            : std::isnan(probe.Terms({Join({part, part})}).Value(name));
  });
}

// As with a last layer that starts at zero: then any weighted mean has the same value.
bool PartsHaveOneValue(const Measurement& whole, const Measurement& split, const TermName& name,
                       const Tolerance& tolerance) {
  return whole.Value(name) != 0 &&
         std::ranges::all_of(split.calls, [&](const Measurement::Call& call) {
           return Near(Measurement{.sum = call.report}.Value(name), whole.Value(name), tolerance);
         });
}

}  // namespace

Cause ExplainTerm(Probe& probe, const Parts& parts, const TermName& name) {
  if (name.name.starts_with(kCollectedPrefix)) return CannotBeCollected();
  const SampleRequest batch = Join(parts);
  Draws draws(probe.runner().workload());
  const Measurement whole = probe.Terms({batch}, {.draws = &draws});
  const Measurement split = probe.Terms(parts, {.draws = &draws});
  if (auto cause = ExplainUnequalBatchLosses(split, probe.tolerance())) return *cause;
  const bool is_batch_term = whole.batch_terms.contains(name) || split.batch_terms.contains(name);
  if (!is_batch_term) {
    if (auto cause = ExplainCount(whole, split, name, probe.tolerance())) return *cause;
    if (auto cause = ExplainByRepeating(probe, batch, name)) return *cause;
  }
  const auto gap = [&](const Parts& cut) {
    const Measurement together = probe.Terms({Join(cut)});
    const Measurement apart = probe.Terms(cut);
    if (!together.status.ok() || !apart.status.ok()) return std::nan("");
    return LossDifference(together.Value(name), apart.Value(name));
  };
  if (IsDueToPadding(probe, parts, gap)) return Padding();
  if (is_batch_term) return CouplingBeforeGather();
  if (std::isnan(split.Value(name))) {
    return HasEmptyMean(probe, parts, name) ? HiddenDivisor(name) : Coupling(name);
  }
  // Only a call on a part notes its divisors.
  const Measurement noted = probe.Terms({batch}, {.call = {.is_part = true}, .draws = &draws});
  const bool divides = whole.scalars.contains(name) && DividesByACount(noted, split);
  if (!divides && BendsAMean(noted, split, name)) return Coupling(name);
  if (!divides && (!WeighsPartsOtherwise(whole, split, name) ||
                   !IsWeightedMean(probe, batch, name) || DivisorHasGradient(probe, batch, name))) {
    return Coupling(name);
  }
  Cause cause = HiddenDivisor(name);
  // A Mean has said how to weight the groups' values. And only training can tell a Dice loss from a
  // mean, by its gradient.
  cause.suits_groups =
      !whole.scalars.contains(name) || (!name.is_metric && batch.split == Split::kEval);
  return cause;
}

Cause ExplainGradient(Probe& probe, const Parts& parts) {
  const SampleRequest batch = Join(parts);
  const Measurement whole = probe.Gradients({batch});
  for (const double scale : {1024.0, 1 / 1024.0}) {
    if (probe.tolerance().is_fp32() &&
        GradientDifference(whole, probe.Gradients({batch}, {.loss_scale = scale})) >
            probe.tolerance().gradient) {
      return Advice(
          "a hook, or a custom backward, clips or normalizes gradients. It sees each part's "
          "gradient, and not the whole batch's.",
          "remove it, and set clip_grad_norm in the job, which clips the whole batch's gradient. "
          "Or change .grad in the task's before_update.");
    }
  }
  const Measurement split = probe.Terms(parts);
  if (auto cause = ExplainUnequalBatchLosses(split, probe.tolerance())) return *cause;
  for (const auto& [name, term] : TermsOf(whole.sum)) {
    if (name.is_metric) continue;
    if (auto cause = ExplainCount(whole, split, name, probe.tolerance())) return *cause;
  }
  const auto gap = [&](const Parts& cut) {
    const Measurement together = probe.Gradients({Join(cut)});
    const Measurement apart = probe.Gradients(cut);
    return together.status.ok() && apart.status.ok() ? GradientDifference(together, apart)
                                                     : std::nan("");
  };
  if (IsDueToPadding(probe, parts, gap)) return Padding();
  for (const TermName& name : whole.scalars) {
    if (name.is_metric || !PartsHaveOneValue(whole, split, name, probe.tolerance())) continue;
    // Samples that meet can have one value at the start too.
    const Measurement noted = probe.Terms({batch}, {.call = {.is_part = true}});
    return DividesByACount(noted, split) ? HiddenDivisor(name) : Coupling(name);
  }
  return Advice(
      "the model couples samples in backward, since the losses agree. Look for a batch statistic "
      "that is detached, or for a hook.",
      absl::StrCat(kHowToGather,
                   "If samples must meet inside the model, set group_size, so that the same ones "
                   "meet on any devices."),
      /*suits_groups=*/true);
}

Cause ExplainFailure(Probe& probe, const SampleRequest& working, int64_t failed_size) {
  const int64_t size = SizeOf(working);
  const auto runs_on = [&](int64_t count) {
    Parts samples;
    for (int64_t i = 0; i < count; ++i) samples.push_back(Slice(working, i % size, i % size + 1));
    return probe.Gradients({Join(samples)}).status.ok();
  };
  if (failed_size == 1 && runs_on(3)) {
    return Advice("the model or the step can't take a call with one sample.",
                  "give squeeze() the dimension to drop, and allow for a call with no targets.");
  }
  std::string fix =
      "take sizes from the input, as in x.view(len(x), -1), and allow for a call with no targets.";
  // Groups that divide the batch are all of one size, apart from those of an epoch's last batch.
  const int64_t batch_size = probe.runner().job().batch_size();
  for (int64_t group = std::min(size, batch_size); group > 1; --group) {
    if (batch_size % group != 0 || !runs_on(group)) continue;
    absl::StrAppend(&fix, " If it needs such a size, as mixup does, set group_size: ", group,
                    " and drop_last: true in the job.");
    break;
  }
  return Advice(absl::StrCat("a batch size baked into the model or the step. It runs on ",
                             Counted(size, "sample"), " but not on ", failed_size, "."),
                fix);
}

}  // namespace gradsum
