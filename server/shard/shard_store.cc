#include "server/shard/shard_store.h"

#include <algorithm>
#include <map>
#include <utility>

#include <ATen/ops/dot.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "common/job/parameter_groups.h"
#include "common/tensor/wrap.h"
#include "server/shard/optimizer.h"

namespace gradsum {

ShardStore::ShardStore(const v1::ShardSetup& setup, const Layout& layout, c10::Device device)
    : optimizer_(setup.optimizer()),
      state_names_(StateNames(optimizer_)),
      device_(device),
      shards_(layout.shards()) {
  const at::TensorOptions options = at::TensorOptions(device).dtype(at::kFloat);
  const int64_t count = layout.ChunksOn(setup.index());
  const auto rows = static_cast<int64_t>(1 + state_names_.size());
  const at::Tensor blocks = at::empty({2, count, rows, layout.chunk_size()}, options);
  const at::Tensor gradients = at::empty({count, layout.chunk_size()}, options);
  squared_norms_ = at::zeros({count}, options);

  for (int64_t place = 0; place < count; ++place) {
    const Extent extent = layout.Chunk(place * shards_ + setup.index());
    Chunk& chunk = chunks_.emplace_back();
    chunk.segments = layout.Segments(extent);
    chunk.gradient = gradients[place].narrow(0, 0, extent.size);
    chunk.squared_norm = squared_norms_[place];
    for (const Segment& segment : chunk.segments) {
      chunk.settings.push_back(
          &SettingsFor(optimizer_, setup.partition().schema().parameters(segment.tensor)));
    }
    for (int slot = 0; slot < 2; ++slot) {
      Version& version = chunk.versions[slot];
      version.block = blocks[slot][place].narrow(1, 0, extent.size);
      for (const Segment& segment : chunk.segments) {
        version.views.push_back(
            version.block.narrow(1, segment.offset_in_extent, segment.size).unbind());
      }
    }
  }
}

void ShardStore::Initialize(int slot, int64_t chunk, absl::Span<const float> weights) {
  Version& version = At(chunk).versions[slot];
  version.block[0].copy_(WrapFloats(weights, device_));
  version.steps.assign(version.views.size(), 0);
  for (size_t i = 0; i < version.views.size(); ++i) {
    for (size_t row = 1; row < version.views[i].size(); ++row) {
      version.views[i][row].fill_(InitialState(*At(chunk).settings[i]));
    }
  }
}

v1::ChunkState ShardStore::State(int slot, int64_t chunk) const {
  const Version& version = At(chunk).versions[slot];
  v1::ChunkState state;
  state.mutable_values()->resize(version.block.nbytes());
  at::from_blob(state.mutable_values()->data(), version.block.sizes(), at::kFloat)
      .copy_(version.block);
  state.mutable_steps()->Assign(version.steps.begin(), version.steps.end());
  return state;
}

bool ShardStore::Fits(int64_t chunk, const v1::ChunkState& state) const {
  return state.values().size() == At(chunk).versions[0].block.nbytes() &&
         state.steps_size() == std::ssize(At(chunk).segments) &&
         std::ranges::all_of(state.steps(), [](int64_t n) { return n >= 0 && n >> 62 == 0; });
}

void ShardStore::SetState(int slot, int64_t chunk, const v1::ChunkState& state) {
  Version& version = At(chunk).versions[slot];
  version.block.copy_(
      at::from_blob(const_cast<char*>(state.values().data()), version.block.sizes(), at::kFloat));
  version.steps.assign(state.steps().begin(), state.steps().end());
}

void ShardStore::Accumulate(int64_t chunk, absl::Span<const float> values, bool first) {
  if (first) {
    At(chunk).gradient.copy_(WrapFloats(values, device_));
  } else {
    At(chunk).gradient.add_(WrapFloats(values, device_));
  }
}

absl::Span<const float> ShardStore::Gradient(int64_t chunk) const {
  const at::Tensor& gradient = At(chunk).gradient;
  return absl::MakeConstSpan(gradient.const_data_ptr<float>(), gradient.numel());
}

void ShardStore::ScaleGradient(int64_t chunk, double scale) { At(chunk).gradient.mul_(scale); }

void ShardStore::Measure(int64_t chunk, absl::Span<const float> gradient) {
  const at::Tensor values = WrapFloats(gradient, device_);
  At(chunk).squared_norm.copy_(at::dot(values, values));
}

double ShardStore::SquaredNorm() const { return squared_norms_.sum(at::kDouble).item<double>(); }

void ShardStore::Update(int slot, int64_t chunk, absl::Span<const float> gradient,
                        const std::string& used, double lr_factor) {
  Chunk& target = At(chunk);
  Version& next = target.versions[slot];
  const Version& current = target.versions[1 - slot];
  next.block.copy_(current.block);
  next.steps = current.steps;

  std::map<std::pair<const v1::Hyperparameters*, int64_t>, Slices> calls;
  for (size_t i = 0; i < target.segments.size(); ++i) {
    if (used[i] == 0) continue;
    const Segment& segment = target.segments[i];
    Slices& slices = calls[{target.settings[i], ++next.steps[i]}];
    slices.weights.push_back(next.views[i][0]);
    slices.gradients.push_back(
        WrapFloats(gradient.subspan(segment.offset_in_extent, segment.size), device_));
    for (size_t row = 0; row < state_names_.size(); ++row) {
      slices.state[state_names_[row]].push_back(next.views[i][row + 1]);
    }
  }
  for (const auto& [key, slices] : calls) {
    ApplyOptimizer(optimizer_.algorithm(), *key.first, lr_factor, key.second, slices);
  }
}

absl::Span<const float> ShardStore::Weights(int slot, int64_t chunk) const {
  const at::Tensor& block = At(chunk).versions[slot].block;
  return absl::MakeConstSpan(block.const_data_ptr<float>(), block.size(1));
}

void ShardStore::CopyWeights(int slot, int64_t chunk, float* destination, bool on_host) const {
  const absl::Span<const float> weights = Weights(slot, chunk);
  WrapFloats({destination, weights.size()}, on_host ? c10::kCPU : device_)
      .copy_(WrapFloats(weights, device_));
}

}  // namespace gradsum
