#include "worker/verify/randomness.h"

#include <algorithm>

#include "common/base/random.h"

namespace gradsum {
namespace {

constexpr uint64_t kLossSeeds = 6;
constexpr uint64_t kGradientSeeds = 2;
// Noise would have to fall on one side this many times running.
constexpr uint64_t kSteadySeeds = 20;
// The same calls round alike, so noise far below the tolerance already counts.
constexpr double kNoiseShare = 0.1;

SampleRequest Reordered(const SampleRequest& samples, uint64_t variant) {
  const int64_t cut = 1 + static_cast<int64_t>(variant) % std::max<int64_t>(SizeOf(samples) - 1, 1);
  SampleRequest rotated = Join({Slice(samples, cut, SizeOf(samples)), Slice(samples, 0, cut)});
  if (variant % 2 == 1) {
    std::ranges::reverse(rotated.indices);
    std::ranges::reverse(rotated.seeds);
  }
  return rotated;
}

SampleRequest Reseeded(SampleRequest samples, uint64_t variant) {
  for (uint64_t& seed : samples.seeds) seed = Mix(seed + variant);
  return samples;
}

// Collate is seeded from its samples' seeds. Augmentation depends on those too, but unlike masking
// or mixup in collate it follows a sample to any place in the batch.
NameSet RandomInCollate(Probe& probe, const SampleRequest& samples, const Tolerance& tolerance) {
  const Measurement first = probe.Losses({samples});
  NameSet by_order;
  for (uint64_t variant = 0; variant < kLossSeeds; ++variant) {
    by_order.merge(ChangedLosses(first, probe.Losses({Reordered(samples, variant)}), tolerance));
  }
  NameSet by_both;
  for (uint64_t variant = 0; variant < kLossSeeds && by_both != by_order; ++variant) {
    const Measurement reseeded = probe.Losses({Reseeded(samples, variant)});
    for (const std::string& name : ChangedLosses(first, reseeded, tolerance)) {
      if (by_order.contains(name)) by_both.insert(name);
    }
  }
  return by_both;
}

}  // namespace

NameSet ChangedLosses(const Measurement& a, const Measurement& b, const Tolerance& tolerance) {
  NameSet changed;
  if (!a.status.ok() || !b.status.ok()) return changed;
  // Both ways, for a term that is finite in just one.
  for (const auto& differences : {LossDifferences(a, b), LossDifferences(b, a)}) {
    for (const auto& [name, difference] : differences) {
      if (difference > kNoiseShare * tolerance.loss) changed.insert(name);
    }
  }
  return changed;
}

NameSet RandomLosses(Probe& probe, const Parts& parts, const Tolerance& tolerance) {
  NameSet random = RandomInCollate(probe, Join(parts), tolerance);
  for (const Parts& calls : {Parts{Join(parts)}, parts}) {
    const Measurement first = probe.Losses(calls);
    for (uint64_t seed = 1; seed <= kLossSeeds; ++seed) {
      random.merge(ChangedLosses(first, probe.Losses(calls, seed), tolerance));
    }
  }
  return random;
}

NameSet SteadilyDifferentLosses(Probe& probe, const Parts& parts, const Tolerance& tolerance) {
  std::map<std::string, double> first_gaps;
  NameSet steady;
  for (uint64_t seed = 0; seed < kSteadySeeds && (seed == 0 || !steady.empty()); ++seed) {
    Parts redrawn;
    for (const SampleRequest& part : parts) redrawn.push_back(Reseeded(part, seed));
    const Measurement whole = probe.Losses({Join(redrawn)}, seed);
    const Measurement split = probe.Losses(redrawn, seed);
    if (!whole.status.ok() || !split.status.ok()) return {};
    if (seed == 0) {
      for (const v1::Term& term : whole.sum.losses()) steady.insert(term.name());
    }
    std::erase_if(steady, [&](const std::string& name) {
      const double gap = whole.Value(name) - split.Value(name);
      const double ratio = gap / first_gaps.emplace(name, gap).first->second;
      const bool repeated = ratio > 0.5 && ratio < 1.5;
      return !repeated || LossDifference(whole.Value(name), split.Value(name)) <= tolerance.loss;
    });
  }
  return steady;
}

NameSet RandomGradients(Probe& probe, const Parts& parts, const NameSet& left_out,
                        const Tolerance& tolerance) {
  NameSet random;
  const Parts whole = {Join(parts)};
  const Measurement first = probe.Gradients(whole, left_out);
  for (uint64_t seed = 1; seed <= kGradientSeeds; ++seed) {
    const Measurement other = probe.Gradients(whole, left_out, seed);
    if (!first.status.ok() || !other.status.ok()) continue;
    const std::vector<double> differences = GradientDifferences(first, other);
    for (size_t i = 0; i < differences.size(); ++i) {
      if (differences[i] > kNoiseShare * tolerance.gradient) {
        random.insert(probe.parameter_names()[i]);
      }
    }
  }
  return random;
}

}  // namespace gradsum
