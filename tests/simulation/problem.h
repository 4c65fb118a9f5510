#pragma once

#include <array>
#include <cstdint>
#include <vector>

// A job whose arithmetic is exact in floats, so that any order of sums must give the same bits.
// Each gradient depends on every weight, so a mix of two versions shows in the result.
namespace gradsum::simulation {

inline constexpr int kWeights = 3;
inline constexpr int64_t kSamples = 11;
inline constexpr int64_t kEvalSamples = 5;
inline constexpr int64_t kBatchSize = 7;
inline constexpr int64_t kSteps = 4;

using Weights = std::array<float, kWeights>;
inline constexpr Weights kStartingWeights = {5, -3, 8};

inline void AddGradient(const Weights& weights, int64_t epoch, int64_t position, Weights& sum) {
  int64_t mixed = 1000 + 31 * epoch + 7 * position;
  for (const float weight : weights) mixed = 3 * mixed + static_cast<int64_t>(weight);
  for (int i = 0; i < kWeights; ++i) sum[i] += static_cast<float>(mixed * (i + 2) % 23 - 11);
}

// Bit p is set for each position p in [begin, end). Such masks add up only if none overlap.
inline double Mask(int64_t begin, int64_t end) { return (1 << end) - (1 << begin); }

// Batches of 7 and 4, in turn.
inline int64_t BatchBegin(int64_t step) { return step % 2 * kBatchSize; }
inline int64_t BatchEnd(int64_t step) { return step % 2 == 0 ? kBatchSize : kSamples; }

// The weights after 0 to kSteps steps of SGD with a learning rate and a momentum of 1.
inline std::vector<Weights> TrainOnOneDevice() {
  std::vector<Weights> history = {kStartingWeights};
  Weights velocity = {};
  for (int64_t step = 0; step < kSteps; ++step) {
    Weights weights = history.back();
    for (int64_t position = BatchBegin(step); position < BatchEnd(step); ++position) {
      AddGradient(weights, step / 2, position, velocity);
    }
    for (int i = 0; i < kWeights; ++i) weights[i] -= velocity[i];
    history.push_back(weights);
  }
  return history;
}

}  // namespace gradsum::simulation
