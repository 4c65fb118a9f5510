#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/base/fragments.h"
#include "common/codec/encoders.h"
#include "common/config/parameter_groups.h"
#include "common/layout/layout.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/shard.pb.h"

namespace gradsum {

// A shard's tensors: two slots of weights and optimizer state, and one gradient. They are allocated
// once, as fp32.
//
// `index` counts the shard's chunks. Calls for different chunks may run at the same time. Methods
// throw as LibTorch does.
class DenseWeights {
 public:
  DenseWeights(const v1::ShardSetup& setup, const Layout& layout);

  // Stores starting weights, with a fresh optimizer state.
  void Initialize(int slot, size_t index, const Fragments& weights);

  // A chunk's weights and optimizer state.
  v1::ChunkState State(int slot, size_t index) const;
  bool Fits(size_t index, const v1::ChunkState& state) const;
  void SetState(int slot, size_t index, const v1::ChunkState& state);

  // Adds to the chunk's gradient, or for the `first` share replaces it. `values` are in the job's
  // wire format. The other gradients here are fp32.
  void Accumulate(size_t index, const Fragments& values, bool first);
  Bytes Gradient(size_t index) const;
  void ScaleGradient(size_t index, double scale);

  // Notes a chunk's part of SquaredNorm.
  void Measure(size_t index, Bytes gradient);
  double SquaredNorm() const;

  // Makes the chunk in `slot` the other slot's after one step. A segment whose byte in `used` is 0
  // is carried over unchanged, step count included.
  void Update(int slot, size_t index, Bytes gradient, const std::string& used, double lr_factor);

  // What a pull in this form gets.
  Bytes Weights(int slot, size_t index, v1::PullRequest::Form form) const;

 private:
  struct Version {
    // [1 + state arrays, chunk size]: the weights, then the state, side by side for the cache.
    at::Tensor block;
    at::Tensor weights;
    // Per segment: its part of each of the block's rows, and how many steps it has taken.
    std::vector<std::vector<at::Tensor>> views;
    std::vector<int64_t> steps;
  };
  struct Chunk {
    std::vector<Segment> segments;
    std::vector<Rule> rules;
    bool one_pass = false;
    std::array<Version, 2> versions;
    at::Tensor gradient;
    at::Tensor squared_norm;
  };

  // The two ways to make `next`'s block.
  void UpdateInOnePass(const Chunk& chunk, const Version& current, Version& next, Bytes gradient,
                       const std::string& used, double lr_factor) const;
  void CopyAndUpdate(const Chunk& chunk, const Version& current, Version& next, Bytes gradient,
                     const std::string& used, double lr_factor) const;

  const v1::Optimizer optimizer_;
  const std::vector<std::string> state_names_;
  const Format wire_;
  const std::unique_ptr<ShardEncoder> encoder_;
  at::Tensor squared_norms_;
  std::vector<Chunk> chunks_;
};

}  // namespace gradsum
