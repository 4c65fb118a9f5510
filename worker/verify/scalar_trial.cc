#include "worker/verify/scalar_trial.h"

#include <algorithm>
#include <cmath>

#include "worker/verify/nudged_weights.h"
#include "worker/verify/randomness.h"

namespace gradsum {
namespace {

// A wrong divisor moves a mean by roughly a tenth of the range of its samples' values.
constexpr double kTellingTolerances = 10;
constexpr double kMostNoise = 0.05;

// How much it says that a loss came out the same whole and split.
Finding WeighAgreement(const Measurement& split, const std::string& name,
                       const Tolerance& tolerance) {
  std::vector<double> values;
  values.reserve(split.calls.size());
  for (const v1::Report& call : split.calls) values.push_back(Measurement{.sum = call}.Value(name));
  const auto [least, most] = std::ranges::minmax(values);
  if (least == most) return most == 0 ? Finding::kZero : Finding::kConstant;
  return LossDifference(least, most) > kTellingTolerances * tolerance.loss ? Finding::kAgrees
                                                                           : Finding::kAlike;
}

class Trial {
 public:
  Trial(Probe& probe, const NameSet& left_out, const OnDifference& on_difference)
      : probe_(probe), left_out_(left_out), on_difference_(on_difference) {}

  Findings Run(const std::vector<SampleRequest>& sets) && {
    const auto try_sets = [&] {
      for (size_t i = 0; i < sets.size(); ++i) TrySet(sets[i], /*seed=*/i);
    };
    try_sets();
    const bool inconclusive = std::ranges::any_of(findings_, [](const auto& named) {
      return named.second >= Finding::kZero && named.second < Finding::kAgrees;
    });
    if (!inconclusive) return std::move(findings_);
    // Only a loss that stays constant now is independent of the samples.
    for (auto& [name, finding] : findings_) {
      if (finding == Finding::kConstant) finding = Finding::kFailsApart;
    }
    WithFlatWeightsNudged(probe_.parameters(), try_sets);
    return std::move(findings_);
  }

 private:
  void TrySet(const SampleRequest& samples, uint64_t seed) {
    const Measurement whole = probe_.Losses({samples}, seed);
    NameSet open = whole.scalar_losses;
    std::erase_if(open, [&](const std::string& name) {
      return left_out_.contains(name) || Note(name, Finding::kFailsApart) == Finding::kDiffers;
    });
    if (open.empty() || !whole.status.ok()) return;

    Parts parts = CutEvenly(samples, SizeOf(samples));
    Measurement split = probe_.Losses(parts, seed);
    if (!split.status.ok()) split = probe_.Losses(parts = CutEvenly(samples, 2), seed);
    if (!split.status.ok()) return;

    const std::map<std::string, double> differences = LossDifferences(whole, split);
    NameSet differing;
    for (const std::string& name : open) {
      if (!differences.contains(name)) {
        Note(name, Finding::kNotFinite);
      } else if (differences.at(name) <= probe_.tolerance().loss) {
        Note(name, WeighAgreement(split, name, probe_.tolerance()));
      } else {
        differing.insert(name);
      }
    }
    if (!differing.empty()) JudgeDifferences(parts, seed, whole, split, differing);
  }

  void JudgeDifferences(const Parts& parts, uint64_t seed, const Measurement& whole,
                        const Measurement& split, const NameSet& differing) {
    const Tolerance tolerance = probe_.tolerance();
    if (!std::ranges::includes(random_, differing)) {
      random_.merge(RandomLosses(probe_, parts, tolerance));
      // A step that counts its calls can have changed since.
      random_.merge(ChangedLosses(whole, probe_.Losses({Join(parts)}, seed), tolerance));
      random_.merge(ChangedLosses(split, probe_.Losses(parts, seed), tolerance));
    }
    const NameSet steady = SteadilyDifferentLosses(probe_, parts, tolerance);
    for (const std::string& name : differing) {
      const bool random = random_.contains(name);
      if (random && !steady.contains(name)) {
        Note(name, Finding::kRandom);
        continue;
      }
      Note(name, Finding::kDiffers);
      const Difference loss = {
          .name = name, .parts = parts, .whole = whole.Value(name), .split = split.Value(name)};
      const double noise =
          random ? std::min(LossDifference(loss.whole, loss.split) / 2, kMostNoise) : 0;
      on_difference_(loss, {.loss = std::max(tolerance.loss, noise)});
    }
  }

  // Returns the finding that now holds.
  Finding Note(const std::string& name, Finding finding) {
    return findings_[name] = std::max(findings_[name], finding);
  }

  Probe& probe_;
  const NameSet& left_out_;
  const OnDifference& on_difference_;
  Findings findings_;
  NameSet random_;
};

}  // namespace

Findings TryScalarLosses(Probe& probe, const std::vector<SampleRequest>& sets,
                         const NameSet& left_out, const OnDifference& on_difference) {
  return Trial(probe, left_out, on_difference).Run(sets);
}

}  // namespace gradsum
