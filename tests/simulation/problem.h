#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <vector>

#include "gradsum/v1/job.pb.h"

// A job whose gradients are small whole numbers, so that any order of sums must give the same bits.
// Each gradient depends on every weight, so a mix of two versions shows in the result.
namespace gradsum::simulation {

inline constexpr int kDense = 3;
inline constexpr int kRows = 4;
inline constexpr int64_t kSamples = 11;
inline constexpr int64_t kEvalSamples = 5;

// The dense ones, then a table's rows. Each is a chunk or a block of its own.
using Weights = std::array<float, kDense + kRows>;
inline constexpr Weights kStartingWeights = {5, -3, 8, 2, -7, 4, 1};

inline constexpr uint64_t kHashOfStartingBuffer = 77;

// Rounded to a float, so that the mean of several devices' equal sums is exact.
inline double SumOf(const Weights& weights) {
  return static_cast<float>(std::accumulate(weights.begin(), weights.end(), 0.0));
}

// Bit p is set for each position p in [begin, end). Such masks add up only if none overlap.
inline double Mask(int64_t begin, int64_t end) { return (1 << end) - (1 << begin); }

struct Problem {
  enum class Table : uint8_t { kNone, kCopies, kRemote };
  enum class Flaw : uint8_t { kNone, kFailsInStep, kFailsInUpdate, kImpureHook };
  struct Step {
    int64_t batch = 0;
    int64_t staleness = 0;
  };

  bool on_devices() const { return job.update() == v1::UPDATE_DEVICES; }
  int64_t last_step() const { return stops_after > 0 ? stops_after : job.steps(); }
  int parts() const { return table == Table::kNone ? kDense : kDense + kRows; }

  int64_t batches_in_epoch() const { return (kSamples - 1) / job.batch_size() + 1; }
  int64_t Begin(int64_t batch) const { return batch % batches_in_epoch() * job.batch_size(); }
  int64_t End(int64_t batch) const { return std::min(Begin(batch) + job.batch_size(), kSamples); }
  bool EvaluatesAfter(int64_t steps) const {
    return steps % batches_in_epoch() == 0 || steps == last_step();
  }

  static int RowOf(int64_t epoch, int64_t position) { return (position / 2 + epoch) % kRows; }
  void AddGradient(const Weights& weights, int64_t epoch, int64_t position, Weights& sum) const;

  // The weights at the start and after each step of SGD with a learning rate of 1, and for the
  // dense ones a momentum of 1, after clipping. In local mode a round's gradients make one step,
  // with Nesterov's.
  std::vector<Weights> Train(const std::vector<Step>& steps) const;
  std::vector<Weights> TrainInOrder() const;

  v1::Job job;
  Table table = Table::kNone;
  // What TrainInOrder gives.
  std::vector<Weights> in_order;

  // The rest is for an optimizer on the devices.
  bool has_unlike_devices = false;
  // If positive, a hook calls gradsum.stop() after this step, or else after its evaluation.
  int64_t stops_after = -1;
  bool stops_in_evaluation = false;
  // The user mends it once it has ended the job.
  Flaw flaw = Flaw::kNone;
  int64_t flawed_step = 0;
};

}  // namespace gradsum::simulation
