#include "server/shard/dense_weights.h"

#include <algorithm>
#include <map>
#include <utility>

#include <ATen/ops/dot.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "common/base/huge_pages.h"
#include "common/codec/decode_fragments.h"
#include "common/codec/wire_formats.h"
#include "common/config/optimizer_state.h"
#include "common/optim/optimizer.h"
#include "common/tensor/wrap.h"
#include "server/shard/one_pass_optimizer.h"

namespace gradsum {
namespace {

at::Tensor Allocate(at::IntArrayRef shape, const at::TensorOptions& options) {
  at::Tensor tensor = at::empty(shape, options);
  AskForHugePages(tensor.data_ptr(), tensor.nbytes());
  return tensor;
}

at::Tensor AsFloats(Bytes bytes) {
  return Wrap(bytes.data(), bytes.size() / sizeof(float), at::kFloat, at::kCPU);
}

}  // namespace

DenseWeights::DenseWeights(const v1::ShardSetup& setup, const Layout& layout)
    : optimizer_(setup.optimizer()),
      state_names_(StateNames(optimizer_, setup.partition().schema())),
      wire_(FormatOf(setup.wire())),
      encoder_(MakeShardEncoder(wire_, layout.ChunksOn(setup.index()), layout.chunk_size())) {
  const at::TensorOptions options = at::kFloat;
  const int64_t count = layout.ChunksOn(setup.index());
  const auto rows = static_cast<int64_t>(1 + state_names_.size());
  const at::Tensor blocks = Allocate({2, count, rows, layout.chunk_size()}, options);
  const at::Tensor gradients = Allocate({count, layout.chunk_size()}, options);
  squared_norms_ = at::zeros({count}, options);

  for (int64_t place = 0; place < count; ++place) {
    const Extent extent = layout.Chunk(layout.placement().PartAt(setup.index(), place));
    Chunk& chunk = chunks_.emplace_back();
    chunk.segments = layout.Segments(extent);
    chunk.gradient = gradients[place].narrow(0, 0, extent.size);
    chunk.squared_norm = squared_norms_[place];
    for (const Segment& segment : chunk.segments) {
      chunk.rules.push_back(
          RuleFor(optimizer_, setup.partition().schema().parameters(segment.tensor)));
    }
    chunk.one_pass = std::ranges::all_of(chunk.rules, [&](const Rule& rule) {
      return HasOnePass(rule) && StateNames(rule) == state_names_;
    });
    for (int slot = 0; slot < 2; ++slot) {
      Version& version = chunk.versions[slot];
      version.block = blocks[slot][place].narrow(1, 0, extent.size);
      version.weights = version.block[0];
      for (const Segment& segment : chunk.segments) {
        version.views.push_back(
            version.block.narrow(1, segment.offset_in_extent, segment.size).unbind());
      }
    }
  }
}

void DenseWeights::Initialize(int slot, size_t index, const Fragments& weights) {
  Version& version = chunks_[index].versions[slot];
  DecodeFragments(Format::kFloat32, weights, /*add=*/false, version.weights);
  encoder_->Encode(slot, index, version.weights, /*is_update=*/false);
  version.steps.assign(version.views.size(), 0);
  for (size_t i = 0; i < version.views.size(); ++i) {
    for (size_t row = 1; row < version.views[i].size(); ++row) {
      version.views[i][row].fill_(InitialState(chunks_[index].rules[i]));
    }
  }
}

v1::ChunkState DenseWeights::State(int slot, size_t index) const {
  const Version& version = chunks_[index].versions[slot];
  v1::ChunkState state;
  state.mutable_values()->resize(version.block.nbytes());
  at::from_blob(state.mutable_values()->data(), version.block.sizes(), at::kFloat)
      .copy_(version.block);
  state.mutable_steps()->Assign(version.steps.begin(), version.steps.end());
  return state;
}

bool DenseWeights::Fits(size_t index, const v1::ChunkState& state) const {
  return state.values().size() == chunks_[index].versions[0].block.nbytes() &&
         state.steps_size() == std::ssize(chunks_[index].segments) &&
         std::ranges::all_of(state.steps(), [](int64_t n) { return n >= 0 && n >> 62 == 0; });
}

void DenseWeights::SetState(int slot, size_t index, const v1::ChunkState& state) {
  Version& version = chunks_[index].versions[slot];
  version.block.copy_(
      at::from_blob(const_cast<char*>(state.values().data()), version.block.sizes(), at::kFloat));
  version.steps.assign(state.steps().begin(), state.steps().end());
  encoder_->Encode(slot, index, version.weights, /*is_update=*/false);
}

void DenseWeights::Accumulate(size_t index, const Fragments& values, bool first) {
  DecodeFragments(wire_, values, /*add=*/!first, chunks_[index].gradient);
}

Bytes DenseWeights::Gradient(size_t index) const { return MemoryOf(chunks_[index].gradient); }

void DenseWeights::ScaleGradient(size_t index, double scale) {
  chunks_[index].gradient.mul_(scale);
}

void DenseWeights::Measure(size_t index, Bytes gradient) {
  const at::Tensor values = AsFloats(gradient);
  chunks_[index].squared_norm.copy_(at::dot(values, values));
}

double DenseWeights::SquaredNorm() const { return squared_norms_.sum(at::kDouble).item<double>(); }

void DenseWeights::Update(int slot, size_t index, Bytes gradient, const std::string& used,
                          double lr_factor) {
  Chunk& target = chunks_[index];
  Version& next = target.versions[slot];
  const Version& current = target.versions[1 - slot];
  next.steps = current.steps;
  if (target.one_pass) {
    UpdateInOnePass(target, current, next, gradient, used, lr_factor);
  } else {
    CopyAndUpdate(target, current, next, gradient, used, lr_factor);
  }
  encoder_->Encode(slot, index, next.weights, /*is_update=*/true);
}

void DenseWeights::UpdateInOnePass(const Chunk& chunk, const Version& current, Version& next,
                                   Bytes gradient, const std::string& used,
                                   double lr_factor) const {
  for (size_t i = 0; i < chunk.segments.size(); ++i) {
    const Segment& segment = chunk.segments[i];
    const int64_t begin = segment.offset_in_extent;
    if (used[i] == 0) {
      next.block.narrow(1, begin, segment.size).copy_(current.block.narrow(1, begin, segment.size));
      continue;
    }
    ApplyInOnePass(chunk.rules[i], lr_factor, ++next.steps[i],
                   {.gradient = reinterpret_cast<const float*>(gradient.data()) + begin,
                    .current = current.block.const_data_ptr<float>() + begin,
                    .next = next.block.mutable_data_ptr<float>() + begin,
                    .size = segment.size,
                    .stride = next.block.stride(0)});
  }
}

void DenseWeights::CopyAndUpdate(const Chunk& chunk, const Version& current, Version& next,
                                 Bytes gradient, const std::string& used, double lr_factor) const {
  next.block.copy_(current.block);
  const at::Tensor values = AsFloats(gradient);
  std::map<std::pair<Rule, int64_t>, Slices> calls;
  for (size_t i = 0; i < chunk.segments.size(); ++i) {
    if (used[i] == 0) continue;
    const Segment& segment = chunk.segments[i];
    Slices& slices = calls[{chunk.rules[i], ++next.steps[i]}];
    slices.weights.push_back(next.views[i][0]);
    slices.gradients.push_back(values.narrow(0, segment.offset_in_extent, segment.size));
    for (size_t row = 0; row < state_names_.size(); ++row) {
      slices.state[state_names_[row]].push_back(next.views[i][row + 1]);
    }
  }
  for (const auto& [key, slices] : calls) {
    ApplyOptimizer(key.first, lr_factor, key.second, slices);
  }
}

Bytes DenseWeights::Weights(int slot, size_t index, v1::PullRequest::Form form) const {
  const at::Tensor& weights = chunks_[index].versions[slot].weights;
  if (form == v1::PullRequest::FORM_MASTER) return MemoryOf(weights);
  return MemoryOf(encoder_->Encoded(slot, index, weights, form == v1::PullRequest::FORM_UPDATE));
}

}  // namespace gradsum
