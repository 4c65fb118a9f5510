#include "worker/devices/gpu_group.h"

#include <algorithm>
#include <utility>

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "common/codec/encoders.h"
#include "common/tensor/guard.h"
#include "common/tensor/wrap.h"
#include "worker/devices/copy_tracker.h"
#include "worker/devices/streams.h"

namespace gradsum {
namespace {

// A bucket, cut into equal slices. For that, the last bucket reaches past the end of the flat
// array.
struct SlicedBucket {
  SlicedBucket(Extent bucket, const GroupSpec& spec) : whole(bucket) {
    const int64_t unit = BlockSize(spec.wire) * (spec.holds_doubles ? 2 : 1) * spec.devices;
    padded = {bucket.begin, (bucket.size + unit - 1) / unit * unit};
    const int64_t size = padded.size / spec.devices;
    padded_slice = {bucket.begin + spec.rank * size, size};
    slice = {padded_slice.begin, std::clamp<int64_t>(bucket.end() - padded_slice.begin, 0, size)};
  }

  Extent whole;
  Extent padded;
  // This GPU's. Without its padding it may be empty.
  Extent padded_slice;
  Extent slice;
};

// The staging arrays again, in pinned memory that the worker's other GPUs and a shard on this host
// can map too.
class HostArrays : public StagingArrays {
 public:
  HostArrays(const Shape& shape, UniqueFd file, const GpuRuntime& runtime)
      : StagingArrays(shape, std::move(file)), pinned_(runtime.Pin(memory()->bytes())) {}

 private:
  const std::shared_ptr<void> pinned_;
};

// What a group holds on its GPU.
struct DeviceArrays : StagingArrays {
  using StagingArrays::StagingArrays;

  const std::unique_ptr<WorkerEncoder> encoder = MakeWorkerEncoder(*this);
};

class GpuGroup final : public DeviceGroup {
 public:
  GpuGroup(const GroupSpec& spec, const GpuRuntime& runtime, c10::Device device,
           UniqueFd host_memory, std::unique_ptr<Collective> collective)
      : spec_(spec),
        device_(device),
        pulled_counter_(static_cast<int>(spec.buckets.size())),
        host_({.size = spec.size,
               .wire = spec.wire,
               .spare_bytes = CopyTracker::BytesFor(pulled_counter_ + 1)},
              std::move(host_memory), runtime),
        collective_(std::move(collective)),
        collectives_(SideStream(device, /*high_priority=*/true)),
        to_host_(SideStream(device)),
        to_device_(SideStream(device)),
        staged_(collective_ ? collectives_ : to_device_),
        copies_(device, MemoryOf(host_.spare()), [this] {
          if (collective_) collective_->CheckHealth();
        }) {
    for (const Extent& bucket : spec.buckets) buckets_.emplace_back(bucket, spec);
    // A GPU that runs the optimizer and stays alone in its job never needs the arrays.
    if (collective_ || !spec.sums_only) Allocate();
    if (!collective_ || buckets_.empty()) return;
    // NCCL connects on first use, in a call that blocks and can't be aborted. Here every device is
    // sure to make that call.
    const c10::StreamGuard guard(collectives_);
    const SlicedBucket& first = buckets_[0];
    collective_->Sum(Gradient(first.whole));
    collective_->ReduceScatter(Gradient(first.padded), Gradient(first.padded_slice));
    collective_->Gather(Gradient(first.padded_slice), Gradient(first.padded));
  }

  // Later work on the compute stream waits for whatever uses the arrays.
  void Drain() const {
    for (const c10::Stream& side : {collectives_, to_host_, to_device_}) Follow(Compute(), side);
  }

  at::Tensor BeginGradient(bool stays) override {
    Allocate();
    // A dropped attempt's buckets may still be on their way, in either direction.
    Drain();
    summed_ = 0;
    stays_ = stays;
    return arrays_->gradient(0);
  }

  bool HasOtherDevices() const override { return collective_ != nullptr; }
  Collective* collective() const override { return collective_.get(); }

  void Contribute(int index, Payload payload) override {
    const SlicedBucket& bucket = buckets_[index];
    const c10::DeviceGuard guard(device_);
    Follow(collectives_, Compute());
    if (collective_ && std::exchange(summed_, index + 1) == index) {
      const c10::StreamGuard summing(collectives_);
      if (stays_) {
        collective_->Sum(Gradient(bucket.whole));
      } else {
        collective_->ReduceScatter(Gradient(bucket.padded), Gradient(bucket.padded_slice));
      }
    }
    if (stays_ || payload == Payload::kNothing || bucket.slice.size == 0) return;
    Follow(to_host_, collectives_);
    const c10::StreamGuard encoding(to_host_);
    const Format format = payload == Payload::kWeights ? Format::kFloat32 : spec_.wire;
    if (format != Format::kFloat32) arrays_->encoder->EncodeGradient(bucket.slice);
    host_.Outgoing(bucket.slice, format)
        .copy_(arrays_->Outgoing(bucket.slice, format), /*non_blocking=*/true);
    copies_.Track(index, to_host_);
  }

  void LoadWeights(const std::function<void(const at::Tensor&)>& load) override {
    Follow(Compute(), staged_);
    load(arrays_->weights());
    // The next weights must not arrive while these are being read.
    Follow(to_device_, Compute());
  }

  at::Tensor LoadSum(bool pulled) override {
    Allocate();
    Drain();
    if (pulled) arrays_->encoder->AdoptSum(pushed_);
    if (!sum_.defined()) sum_ = arrays_->gradient(0).narrow(0, 0, spec_.size);
    return sum_;
  }

  std::shared_ptr<SharedMemory> memory() const override { return host_.memory(); }

  Bytes Outgoing(int bucket, Extent chunk, Format format) override {
    copies_.Await(bucket);
    return MemoryOf(host_.Outgoing(chunk, format));
  }

  void AwaitRoom() override { copies_.Await(pulled_counter_); }

  MutableBytes Incoming(Extent chunk, Format format) override {
    return MemoryOf(host_.Incoming(chunk, format));
  }

  Stager stager() const override { return collective_ ? Stager::kEveryDevice : Stager::kAgent; }

  // A sum replaces the gradient, whose buckets have all left the GPU by the time that it arrives.
  void Stage(int first, int end, Format format, bool is_idle) override {
    const c10::DeviceGuard guard(device_);
    if (is_idle) {
      Allocate();
      Drain();
      Follow(to_device_, Compute());
    }
    for (int index = first; index < end; ++index) {
      const SlicedBucket& bucket = buckets_.at(index);
      if (bucket.slice.size > 0) {
        const c10::StreamGuard copying(to_device_);
        arrays_->Incoming(bucket.slice, format)
            .copy_(host_.Incoming(bucket.slice, format), /*non_blocking=*/true);
      }
      const c10::StreamGuard gathering(staged_);
      if (collective_) {
        Follow(staged_, to_device_);
        collective_->Gather(arrays_->Incoming(bucket.padded_slice, format),
                            arrays_->Incoming(bucket.padded, format));
      }
      if (!spec_.sums_only) arrays_->encoder->Arrived(bucket.whole);
    }
    copies_.Track(pulled_counter_, to_device_);
  }

  void Adopt(bool as_update) override {
    pushed_ = as_update;
    if (spec_.sums_only) return;
    const c10::StreamGuard guard(staged_);
    // The residual may still be in use for a dropped attempt.
    Follow(staged_, to_host_);
    arrays_->encoder->Adopt(as_update);
  }

  void Abort() override {
    copies_.Abort();
    if (collective_) collective_->Abort();
  }

 private:
  c10::Stream Compute() const { return CurrentStream(device_); }

  at::Tensor Gradient(Extent extent) const {
    return arrays_->gradient(0).narrow(0, extent.begin, extent.size).view(spec_.type());
  }

  void Allocate() {
    if (arrays_) return;
    const int64_t size = buckets_.empty() ? spec_.size : buckets_.back().padded.end();
    arrays_ = std::make_unique<DeviceArrays>(
        StagingArrays::Shape{.size = size, .wire = spec_.wire, .in_place = spec_.sums_only},
        device_);
    // The allocator may have reused blocks that the compute stream is still working on.
    for (const c10::Stream& side : {collectives_, to_device_}) Follow(side, Compute());
  }

  const GroupSpec spec_;
  const c10::Device device_;
  std::vector<SlicedBucket> buckets_;
  // Each bucket has a counter for its copies to the host. This one is for all copies back.
  const int pulled_counter_;
  const HostArrays host_;
  std::unique_ptr<const DeviceArrays> arrays_;
  at::Tensor sum_;
  const std::unique_ptr<Collective> collective_;
  const c10::Stream collectives_;
  const c10::Stream to_host_;
  const c10::Stream to_device_;
  // The one of those on which a pulled bucket becomes whole.
  const c10::Stream staged_;
  CopyTracker copies_;
  // How many of this attempt's buckets the collective has been given.
  int summed_ = 0;
  bool stays_ = false;
  // What Adopt was last told.
  bool pushed_ = false;
};

}  // namespace

std::shared_ptr<DeviceGroup> MakeGpuGroup(const GroupSpec& spec, const GpuRuntime& runtime,
                                          c10::Device device, UniqueFd host_memory,
                                          std::unique_ptr<Collective> collective) {
  return {new GpuGroup(spec, runtime, device, std::move(host_memory), std::move(collective)),
          [device](GpuGroup* group) {
            // After a fault of the GPU, every call throws, and nothing will reuse the memory.
            Guard([&] {
              // The last owner may be a thread that has never used the GPU. Freeing from there
              // would make a context on GPU 0.
              const c10::DeviceGuard guard(device);
              const std::unique_ptr<GpuGroup> owned(group);
              // The arrays go back to the allocator, which knows only of the compute stream.
              owned->Drain();
            }).IgnoreError();
          }};
}

}  // namespace gradsum
