#include "worker/verify/comparison.h"

#include <algorithm>
#include <set>

#include "common/tensor/guard.h"
#include "worker/verify/randomness.h"

namespace gradsum {
namespace {

// A ReLU that rounding flips can move a gradient this many tolerances, but seldom in two batches.
constexpr double kFlukeTolerances = 20;

std::vector<Parts> SplitsOf(const SampleRequest& batch) {
  const int64_t size = SizeOf(batch);
  std::vector<Parts> splits = {CutUnevenly(batch)};
  if (size > 2) splits.push_back(CutEvenly(batch, size));
  return splits;
}

// One round of every split of every batch, given what is known to be random.
class Round {
 public:
  Round(Probe& probe, const NameSet& random_losses, const Tolerance& tolerance)
      : probe_(probe), random_losses_(random_losses), tolerance_(tolerance) {
    for (const std::string& name : probe.parameter_names()) result_.gradients.push_back({name});
    batches_beyond_.resize(result_.gradients.size());
  }

  Comparison Run(const std::vector<SampleRequest>& batches) && {
    for (size_t i = 0; i < batches.size(); ++i) {
      const Measurement whole = Measure({batches[i]});
      ThrowIfError(whole.status);
      for (const v1::Term& term : whole.sum.losses()) losses_[term.name()];
      for (const Parts& parts : SplitsOf(batches[i])) AddSplit(i, whole, parts);
    }
    for (auto& [name, loss] : losses_) {
      loss.name = name;
      loss.random = random_losses_.contains(name);
      loss.beyond_rounding = !loss.random && loss.largest > tolerance_.loss;
      result_.losses.push_back(std::move(loss));
    }
    for (size_t i = 0; i < result_.gradients.size(); ++i) {
      Difference& gradient = result_.gradients[i];
      gradient.beyond_rounding = batches_beyond_[i].size() >= std::min<size_t>(2, batches.size()) ||
                                 gradient.largest > kFlukeTolerances * tolerance_.gradient;
    }
    return std::move(result_);
  }

 private:
  Measurement Measure(const Parts& parts) {
    Measurement measured = probe_.Gradients(parts, random_losses_);
    if (result_.counts.ok()) result_.counts = probe_.CheckAnnouncedCounts(parts, measured);
    return measured;
  }

  void AddSplit(size_t batch, const Measurement& whole, const Parts& parts) {
    const Measurement split = Measure(parts);
    if (!split.status.ok()) {
      if (result_.failed_parts.empty()) {
        result_.failed_parts = parts;
        result_.failure = {.status = split.status, .failed_size = split.failed_size};
      }
      return;
    }
    for (const auto& [name, difference] : LossDifferences(whole, split)) {
      if (difference <= losses_[name].largest) continue;
      losses_[name] = {.largest = difference,
                       .parts = parts,
                       .whole = whole.Value(name),
                       .split = split.Value(name)};
    }
    const std::vector<double> differences = GradientDifferences(whole, split);
    for (size_t i = 0; i < differences.size(); ++i) {
      if (differences[i] > tolerance_.gradient) batches_beyond_[i].insert(batch);
      if (differences[i] > result_.gradients[i].largest) {
        result_.gradients[i].largest = differences[i];
        result_.gradients[i].parts = parts;
      }
    }
  }

  Probe& probe_;
  const NameSet& random_losses_;
  Tolerance tolerance_;
  Comparison result_;
  std::map<std::string, Difference> losses_;
  // For each gradient, the batches in which it was beyond the tolerance.
  std::vector<std::set<size_t>> batches_beyond_;
};

// Returns whether a loss that differed turned out to be random.
bool FindMoreRandomLosses(Probe& probe, const Comparison& comparison, const Tolerance& tolerance,
                          NameSet& random) {
  const size_t known = random.size();
  for (const Difference& loss : comparison.losses) {
    if (!loss.beyond_rounding || random.contains(loss.name)) continue;
    random.merge(RandomLosses(probe, loss.parts, tolerance));
  }
  return random.size() > known;
}

void ExcuseRandomGradients(Probe& probe, const NameSet& random_losses, const Tolerance& tolerance,
                           std::vector<Difference>& gradients) {
  while (const Difference* first = FirstBeyondRounding(gradients)) {
    const NameSet random = RandomGradients(probe, first->parts, random_losses, tolerance);
    for (Difference& gradient : gradients) {
      if (!random.contains(gradient.name)) continue;
      gradient.random = true;
      gradient.beyond_rounding = false;
    }
    if (!first->random) return;
  }
}

}  // namespace

const Difference* FirstBeyondRounding(const std::vector<Difference>& differences) {
  const auto first = std::ranges::find_if(differences, &Difference::beyond_rounding);
  return first == differences.end() ? nullptr : &*first;
}

bool Comparison::Agrees() const {
  return failure.status.ok() && counts.ok() && FirstBeyondRounding(losses) == nullptr &&
         FirstBeyondRounding(gradients) == nullptr;
}

int Comparison::RandomCount() const {
  return static_cast<int>(std::ranges::count_if(losses, &Difference::random) +
                          std::ranges::count_if(gradients, &Difference::random));
}

Comparison Compare(Probe& probe, const std::vector<SampleRequest>& batches,
                   const Tolerance& tolerance) {
  NameSet random =
      ChangedLosses(probe.Losses({batches[0]}), probe.Losses({batches[0]}, /*seed=*/1), tolerance);
  while (true) {
    Comparison comparison = Round(probe, random, tolerance).Run(batches);
    // The gradients must then be taken again, without that loss.
    if (FindMoreRandomLosses(probe, comparison, tolerance, random)) continue;
    ExcuseRandomGradients(probe, random, tolerance, comparison.gradients);
    return comparison;
  }
}

}  // namespace gradsum
