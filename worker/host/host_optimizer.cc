#include "worker/host/host_optimizer.h"

#include <cmath>
#include <map>
#include <string>
#include <utility>

#include <ATen/ops/dot.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sub.h>

#include "common/codec/wire_formats.h"
#include "common/config/optimizer_state.h"
#include "common/optim/optimizer.h"
#include "common/tensor/guard.h"
#include "common/tensor/wrap.h"
#include "worker/devices/device_group.h"

namespace gradsum {
namespace {

at::Tensor AsFloats(Bytes bytes) { return WrapBytes(bytes).view(at::kFloat); }

StagingArrays SharedArrays(const StagingArrays::Shape& shape) {
  return {shape, ValueOrThrow(NewMemoryFile())};
}

class HostOptimizer final : public LocalOptimizer {
 public:
  HostOptimizer(const v1::Job& job, const v1::Schema& schema, const Layout& layout,
                std::vector<Extent> buckets, std::shared_ptr<StagingArea> devices)
      : optimizer_(job.optimizer()),
        layout_(layout),
        buckets_(std::move(buckets)),
        devices_(std::move(devices)),
        arrays_(SharedArrays({layout.size(), FormatOf(job.wire())})),
        staging_(MakePlainGroup(arrays_)),
        weights_(AsFloats(devices_->Incoming({0, layout.size()}, Format::kFloat32))),
        state_names_(StateNames(optimizer_, schema)),
        state_(at::empty({std::ssize(state_names_), layout.size()}, at::kFloat)),
        steps_(layout.tensors()),
        counted_steps_(steps_),
        gradients_(buckets_.size()),
        used_(layout.tensors(), 0) {
    for (int i = 0; i < layout.tensors(); ++i) {
      rules_.push_back(RuleFor(optimizer_, schema.parameters(i)));
      state_.narrow(1, layout.Tensor(i).begin, layout.Tensor(i).size)
          .fill_(InitialState(rules_[i]));
    }
    counted_state_ = state_.clone();
  }

  std::shared_ptr<StagingArea> staging() const { return staging_; }

  void Reset() override { weights_.copy_(arrays_.weights()); }

  void BeginRound(uint64_t attempt, uint64_t last_counted) override {
    Reset();
    if (std::exchange(round_, attempt) == last_counted) {
      counted_state_.copy_(state_);
      counted_steps_ = steps_;
    } else {
      state_.copy_(counted_state_);
      steps_ = counted_steps_;
    }
  }

  void Publish() override { devices_->Arrived({0, layout_.size()}, Format::kFloat32); }

  void PassOn(const v1::BucketReady& bucket) override {
    const Extent extent = buckets_[bucket.bucket()];
    arrays_.gradient(0).narrow(0, extent.begin, extent.size).copy_(Summed(bucket.bucket()));
  }

  void Take(const v1::BucketReady& bucket) override {
    used_.replace(bucket.first_tensor(), bucket.used().size(), bucket.used());
  }

  double GradientNorm() override {
    double squared = 0;
    for (int bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
      gradients_[bucket] = Summed(bucket);
      // In chunks, as a long sum of floats loses digits.
      for (const at::Tensor& chunk : gradients_[bucket].split(layout_.chunk_size())) {
        squared += at::dot(chunk, chunk).item<double>();
      }
    }
    return std::sqrt(squared);
  }

  void Step(double scale, double lr_factor) override {
    for (size_t i = 0; i < steps_.size(); ++i) steps_[i] += used_[i];
    std::map<std::pair<Rule, int64_t>, Slices> calls;
    for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
      if (scale != 1) gradients_[bucket].mul_(scale);
      for (const Segment& segment : layout_.Segments(buckets_[bucket])) {
        if (used_[segment.tensor] == 0) continue;
        const int64_t begin = buckets_[bucket].begin + segment.offset_in_extent;
        Slices& slices = calls[{rules_[segment.tensor], steps_[segment.tensor]}];
        slices.weights.push_back(weights_.narrow(0, begin, segment.size));
        slices.gradients.push_back(
            gradients_[bucket].narrow(0, segment.offset_in_extent, segment.size));
        for (int64_t row = 0; row < std::ssize(state_names_); ++row) {
          slices.state[state_names_[row]].push_back(state_[row].narrow(0, begin, segment.size));
        }
      }
    }
    for (const auto& [key, slices] : calls) {
      ApplyOptimizer(key.first, lr_factor, key.second, slices);
    }
  }

  std::vector<v1::BucketReady> EndRound(double part) override {
    at::Tensor change = arrays_.gradient(0);
    at::sub_out(change, arrays_.weights(), weights_).mul_(part);
    // An infinite weight that has stayed so, as in a mask, has not changed.
    change.masked_fill_(arrays_.weights().eq(weights_), 0);
    std::vector<v1::BucketReady> ready(buckets_.size());
    for (int bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
      const std::vector<Segment> segments = layout_.Segments(buckets_[bucket]);
      ready[bucket].set_bucket(bucket);
      ready[bucket].set_first_tensor(segments.front().tensor);
      ready[bucket].set_lr_factor(1);
      for (int i = segments.front().tensor; i <= segments.back().tensor; ++i) {
        *ready[bucket].mutable_used() += steps_[i] != counted_steps_[i] ? '\1' : '\0';
      }
    }
    return ready;
  }

 private:
  at::Tensor Summed(int bucket) const {
    return AsFloats(devices_->Outgoing(bucket, buckets_[bucket], Format::kFloat32));
  }

  const v1::Optimizer optimizer_;
  const Layout layout_;
  const std::vector<Extent> buckets_;
  const std::shared_ptr<StagingArea> devices_;
  const StagingArrays arrays_;
  const std::shared_ptr<StagingArea> staging_;
  // Where the devices load them from.
  const at::Tensor weights_;
  std::vector<Rule> rules_;

  const std::vector<std::string> state_names_;
  const at::Tensor state_;
  std::vector<int64_t> steps_;
  // As the last round that counted left them.
  at::Tensor counted_state_;
  std::vector<int64_t> counted_steps_;
  uint64_t round_ = 0;

  std::vector<at::Tensor> gradients_;
  std::string used_;
};

}  // namespace

std::unique_ptr<LocalOptimizer> MakeHostOptimizer(const v1::Job& job, const v1::Schema& schema,
                                                  const Layout& layout, std::vector<Extent> buckets,
                                                  std::shared_ptr<StagingArea>& staging) {
  auto optimizer =
      std::make_unique<HostOptimizer>(job, schema, layout, std::move(buckets), staging);
  staging = optimizer->staging();
  return optimizer;
}

}  // namespace gradsum
