#include "worker/verify/comparison.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "common/protocol/tally.h"

namespace gradsum {
namespace {

// A ReLU that rounding flips can move a gradient this many tolerances, but seldom in two batches.
constexpr double kFlukeTolerances = 20;
// Noise would have to fall on one side this many times running.
constexpr uint64_t kSteadySeeds = 12;
// Gradients this much larger than the first step's make a hook that clips them show.
constexpr double kLargeScale = 1024;

// The terms of `candidates` that these parts change by about the same amount, whatever is drawn.
std::set<TermName> SteadilyDifferent(Probe& probe, const Parts& parts,
                                     std::set<TermName> candidates) {
  std::map<TermName, double> first_gaps;
  for (uint64_t seed = 1; seed <= kSteadySeeds && !candidates.empty(); ++seed) {
    const ProbeOptions seeded = {.call = {.seed = seed, .is_part = false}};
    const Measurement whole = probe.Terms({Join(parts)}, seeded);
    const Measurement split = probe.Terms(parts, seeded);
    if (!whole.status.ok() || !split.status.ok()) return {};
    std::erase_if(candidates, [&](const TermName& name) {
      const double gap = whole.Value(name) - split.Value(name);
      const double ratio = gap / first_gaps.emplace(name, gap).first->second;
      const bool repeated = ratio > 0.5 && ratio < 1.5;
      return !repeated ||
             LossDifference(whole.Value(name), split.Value(name)) <= probe.tolerance().loss;
    });
  }
  return candidates;
}

std::optional<std::string> OtherLayer(const Measurement& whole, const Measurement& split) {
  const std::vector<std::string>& all = whole.calls[0].norm_layers;
  for (const Measurement::Call& call : split.calls) {
    const auto [in_whole, in_part] = std::ranges::mismatch(all, call.norm_layers);
    if (in_whole != all.end()) return *in_whole;
    if (in_part != call.norm_layers.end()) return *in_part;
  }
  return std::nullopt;
}

class Comparer {
 public:
  Comparer(Probe& probe, const std::function<void(size_t)>& on_progress)
      : probe_(probe), on_progress_(on_progress) {}

  Comparison Run(const std::vector<Trial>& trials) && {
    for (const Trial& trial : trials) {
      RunTrial(trial);
      on_progress_(++trial_);
    }
    const size_t several = std::min<size_t>(2, judged_trials_);
    for (auto& [name, term] : result_.terms) {
      // In half precision, rounding may flip a prediction.
      const size_t needed = name.is_metric && !tolerance().is_fp32() ? several : 1;
      term.beyond_rounding = term_trials_[name].size() >= std::max<size_t>(needed, 1);
    }
    for (auto& [i, beyond] : gradient_trials_) {
      Difference& gradient = result_.gradients[i].second;
      gradient.beyond_rounding =
          beyond.size() >= 2 || gradient.largest > kFlukeTolerances * tolerance().gradient;
    }
    return std::move(result_);
  }

 private:
  const Tolerance& tolerance() const { return probe_.tolerance(); }

  void RunTrial(const Trial& trial) {
    // Calibrating also gives the second call that shows what isn't repeatable.
    std::optional<Measurement> earlier;
    if (judged_trials_ == 0) earlier = probe_.Calibrate(trial.whole, trial.with_gradients);
    Draws draws(probe_.runner().workload());
    const ProbeOptions options = {
        .call = {.with_gradients = trial.with_gradients, .is_part = false},
        .draws = &draws,
        .loss_scale = trial_ == 1 && tolerance().is_fp32() ? kLargeScale : 1};
    const Measurement whole =
        earlier && !earlier->status.ok() ? *earlier : probe_.Gradients({trial.whole}, options);
    result_.whole_failure.Update(whole.status);
    if (!whole.status.ok() || whole.calls.empty()) return;
    ++judged_trials_;
    on_progress_(trial_);
    if (earlier) FindUnrepeatable(*earlier, whole);
    for (const auto& [name, term] : TermsOf(whole.sum)) result_.terms[name];
    if (trial.whole.split == Split::kTrain && trial.with_gradients &&
        !whole.batch_terms.contains({false, kStandInForBatchLoss})) {
      CompareReference(trial.whole, whole, options, draws.any());
    }
    for (const Parts& parts : trial.splits) {
      Measurement split = probe_.Gradients(parts, options);
      if (probe_.LearnMeanSites(trial.whole, split.mean_sites)) {
        split = probe_.Gradients(parts, options);
      }
      if (split.status.ok()) {
        AddSplit(parts, whole, split, draws);
      } else if (!result_.split_failure) {
        split.gradients.clear();
        result_.split_failure = {parts, std::move(split)};
      }
    }
  }

  void FindUnrepeatable(const Measurement& first, const Measurement& second) {
    for (const AttributeChange& change : second.calls[0].attributes) {
      if (change.obstacle == AttributeChange::Obstacle::kGenerator) {
        result_.own_generator = change.name;
      }
    }
    for (const auto& [name, difference] : TermDifferences(first, second)) {
      if (difference <= tolerance().loss) continue;
      unrepeatable_.insert(name);
      if (!name.is_metric && !result_.unrepeatable) result_.unrepeatable = name;
    }
  }

  void CompareReference(const SampleRequest& samples, const Measurement& step, ProbeOptions options,
                        bool is_random) {
    options.draws = nullptr;
    options.call.reference = true;
    const Measurement reference = probe_.Gradients({samples}, options);
    result_.whole_failure.Update(reference.status);
    Difference difference = {
        .parts = {samples}, .whole = TotalLoss(reference.sum), .split = TotalLoss(step.sum)};
    if (reference.sum.losses().empty() || !std::isfinite(difference.whole)) return;
    difference.largest = LossDifference(difference.whole, difference.split);
    difference.beyond_rounding =
        difference.largest > tolerance().loss ||
        GradientDifference(reference, step) > kFlukeTolerances * tolerance().gradient;
    // The step and the reference loss may draw in another order.
    if (difference.beyond_rounding && is_random) difference = {.largest = 0, .random = true};
    if (!result_.reference || !result_.reference->beyond_rounding) result_.reference = difference;
  }

  // Whether each sample had the same draws in the split as in the whole.
  bool DrewAlike(const SampleRequest& samples, const Measurement& whole, const Measurement& split,
                 Draws& draws) {
    const auto same_generators = [&](const Measurement::Call& call) {
      return call.other_generators == whole.calls[0].other_generators;
    };
    if (!draws.Aligned() || !std::ranges::all_of(split.calls, same_generators)) return false;
    // An operator whose draws are not replayed shows under another seed.
    const Measurement reseeded =
        probe_.Terms({samples}, {.call = {.torch_seed = 1, .is_part = false}, .draws = &draws});
    return std::ranges::all_of(TermDifferences(whole, reseeded), [&](const auto& term) {
      return term.second <= tolerance().loss / 10 || unrepeatable_.contains(term.first);
    });
  }

  void AddSplit(const Parts& parts, const Measurement& whole, const Measurement& split,
                Draws& draws) {
    result_.calls.insert(result_.calls.end(), split.calls.begin(), split.calls.end());
    if (const auto layer = OtherLayer(whole, split); layer && !result_.other_layers) {
      result_.other_layers = {parts, *layer};
    }
    const std::map<TermName, double> terms = TermDifferences(whole, split);
    const std::vector<double> gradients = GradientDifferences(whole, split);
    std::set<TermName> differing;
    for (const auto& [name, difference] : terms) {
      if (difference > tolerance().loss && !unrepeatable_.contains(name)) differing.insert(name);
    }
    const bool any_differs = !differing.empty() || std::ranges::any_of(gradients, [&](double one) {
      return one > tolerance().gradient;
    });
    const bool by_chance = any_differs && !DrewAlike(Join(parts), whole, split, draws);
    if (by_chance) differing = SteadilyDifferent(probe_, parts, std::move(differing));

    for (const auto& [name, difference] : terms) {
      Difference& term = result_.terms[name];
      if (differing.contains(name)) term_trials_[name].insert(trial_);
      if (difference > tolerance().loss && !differing.contains(name)) {
        term.random = true;
      } else if (difference > term.largest) {
        term = {difference, parts, whole.Value(name), split.Value(name), term.random};
      }
    }
    AddGradients(parts, gradients, by_chance);
  }

  void AddGradients(const Parts& parts, const std::vector<double>& differences, bool by_chance) {
    if (result_.gradients.empty() && !differences.empty()) {
      const Replica& replica = probe_.runner().replica();
      for (const at::Tensor& parameter : replica.trained()) {
        result_.gradients.push_back({replica.NameOf(parameter), {}});
      }
    }
    for (size_t i = 0; i < differences.size(); ++i) {
      Difference& gradient = result_.gradients[i].second;
      const bool beyond = differences[i] > tolerance().gradient;
      if (beyond && by_chance) {
        gradient.random = true;
        continue;
      }
      if (beyond) gradient_trials_[i].insert(trial_);
      if (differences[i] > gradient.largest) {
        gradient = {.largest = differences[i], .parts = parts, .random = gradient.random};
      }
    }
  }

  Probe& probe_;
  const std::function<void(size_t)>& on_progress_;
  Comparison result_;
  size_t trial_ = 0;
  size_t judged_trials_ = 0;
  std::set<TermName> unrepeatable_;
  // The trials in which each term, and each gradient, was beyond the tolerance.
  std::map<TermName, std::set<size_t>> term_trials_;
  std::map<size_t, std::set<size_t>> gradient_trials_;
};

}  // namespace

Comparison Compare(Probe& probe, const std::vector<Trial>& trials,
                   const std::function<void(size_t)>& on_progress) {
  return Comparer(probe, on_progress).Run(trials);
}

}  // namespace gradsum
