#include "worker/devices/gpu_group.h"

#include <chrono>
#include <thread>
#include <utility>

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "common/codec/encoders.h"
#include "common/tensor/guard.h"
#include "common/tensor/wrap.h"
#include "worker/devices/streams.h"

namespace gradsum {
namespace {

// Every device has queued a bucket's work before anyone waits for it, so only a fault takes long.
constexpr std::chrono::minutes kBucketDeadline(10);
constexpr std::chrono::microseconds kPollInterval(20);

// The staging arrays again, in pinned memory that a shard on this host can map too.
class HostArrays : public StagingArrays {
 public:
  HostArrays(const Shape& shape, const GpuRuntime& runtime)
      : StagingArrays(shape, ValueOrThrow(NewMemoryFile())),
        pinned_(runtime.Pin(memory()->bytes())) {}

 private:
  const std::shared_ptr<void> pinned_;
};

// What a group holds on its GPU.
struct DeviceArrays : StagingArrays {
  DeviceArrays(const GroupSpec& spec, c10::Device device)
      : StagingArrays({spec.size, spec.rank == 0 ? spec.wire : Format::kFloat32, 1, spec.sums_only},
                      device) {}

  const std::unique_ptr<WorkerEncoder> encoder = MakeWorkerEncoder(*this);
};

class GpuGroup final : public DeviceGroup {
 public:
  GpuGroup(const GroupSpec& spec, const GpuRuntime& runtime, c10::Device device,
           std::unique_ptr<Collective> collective)
      : spec_(spec),
        device_(device),
        host_(spec.rank == 0 ? std::make_unique<HostArrays>(
                                   StagingArrays::Shape{spec.size, spec.wire}, runtime)
                             : nullptr),
        collectives_(SideStream(device, /*high_priority=*/true)),
        to_host_(SideStream(device)),
        to_device_(SideStream(device)),
        collective_(std::move(collective)) {
    for (size_t i = 0; i < spec.buckets.size(); ++i) on_host_.emplace_back(device.type());
    // A GPU that runs the optimizer and stays alone in its job never needs the arrays.
    if (collective_ || !spec.sums_only) Allocate();
    if (!collective_) return;
    // NCCL connects on first use, in a call that blocks and can't be aborted. Here every device is
    // sure to make that call.
    const c10::StreamGuard guard(collectives_);
    const at::Tensor first =
        Gradient(spec.buckets.empty() ? Extent{0, spec.size} : spec.buckets[0]);
    collective_->Sum(first, 0);
    collective_->Sum(first, Collective::kEveryRank);
    collective_->Broadcast(arrays_->weights(), 0);
    Follow(to_device_, collectives_);
  }

  // The arrays go back to the allocator, which knows only of the compute stream.
  void Drain() const {
    for (const c10::Stream& side : {collectives_, to_host_, to_device_}) Follow(Compute(), side);
  }

  at::Tensor BeginGradient(bool stays) override {
    Allocate();
    // A dropped attempt's buckets may still be on their way.
    Follow(Compute(), collectives_);
    Follow(Compute(), to_host_);
    summed_ = 0;
    stays_ = stays;
    return arrays_->gradient(0);
  }

  bool HasOtherDevices() const override { return collective_ != nullptr; }
  bool MayWaitForOtherDevices() const override { return HasOtherDevices(); }

  void Contribute(int bucket, Payload payload) override {
    const Extent extent = spec_.buckets[bucket];
    const c10::DeviceGuard guard(device_);
    Follow(collectives_, Compute());
    if (collective_ && std::exchange(summed_, bucket + 1) == bucket) {
      const c10::StreamGuard summing(collectives_);
      collective_->Sum(Gradient(extent), stays_ ? Collective::kEveryRank : 0);
    }
    if (!host_ || stays_ || payload == Payload::kNothing) return;
    Follow(to_host_, collectives_);
    const c10::StreamGuard encoding(to_host_);
    const Format format = payload == Payload::kWeights ? Format::kFloat32 : spec_.wire;
    if (format != Format::kFloat32) arrays_->encoder->EncodeGradient(extent);
    host_->Outgoing(extent, format).copy_(arrays_->Outgoing(extent, format), /*non_blocking=*/true);
    on_host_[bucket].record(to_host_);
  }

  void LoadWeights(const std::function<void(const at::Tensor&)>& load) override {
    Broadcast();
    load(arrays_->weights());
    // The next weights must not arrive, by a copy or a collective, while these are being read.
    Follow(to_device_, Compute());
  }

  // The sum replaces the gradient, so it stays on the host until its step has committed: the pull
  // of a dropped attempt may still be arriving during the next backward.
  at::Tensor LoadSum(bool pulled) override {
    Allocate();
    Drain();
    if (!pulled) return arrays_->gradient(0);
    Follow(to_device_, Compute());
    if (host_) {
      const c10::StreamGuard guard(to_device_);
      const Extent all = {0, spec_.size};
      // It blocks, so that the next pull may overwrite the host's copy.
      arrays_->Incoming(all, spec_.wire).copy_(host_->Incoming(all, spec_.wire));
      arrays_->encoder->AdoptSum(pushed_);
    }
    Broadcast();
    return arrays_->gradient(0);
  }

  std::shared_ptr<SharedMemory> memory() const override { return host_->memory(); }

  Bytes Outgoing(int bucket, Extent chunk, Format format) override {
    const c10::DeviceGuard guard(device_);
    const auto deadline = std::chrono::steady_clock::now() + kBucketDeadline;
    // Polled, because a blocking wait would never see NCCL's asynchronous errors.
    while (!on_host_[bucket].query()) {
      if (collective_) collective_->CheckHealth();
      if (std::chrono::steady_clock::now() > deadline) {
        ThrowIfError(absl::AbortedError("the GPUs did not finish a gradient in 10 minutes"));
      }
      std::this_thread::sleep_for(kPollInterval);
    }
    return MemoryOf(host_->Outgoing(chunk, format));
  }

  MutableBytes Incoming(Extent chunk, Format format) override {
    return MemoryOf(host_->Incoming(chunk, format));
  }

  void Arrived(Extent chunk, Format format) override {
    if (spec_.sums_only) return;
    const c10::StreamGuard guard(to_device_);
    arrays_->Incoming(chunk, format).copy_(host_->Incoming(chunk, format), /*non_blocking=*/true);
    arrays_->encoder->Arrived(chunk);
  }

  void Adopt(bool as_update) override {
    pushed_ = as_update;
    if (spec_.sums_only) return;
    const c10::StreamGuard guard(to_device_);
    // The residual may still be in use for a dropped attempt.
    Follow(to_device_, to_host_);
    arrays_->encoder->Adopt(as_update);
  }

  void Abort() override {
    if (collective_) collective_->Abort();
  }

 private:
  c10::Stream Compute() const { return CurrentStream(device_); }

  at::Tensor Gradient(Extent extent) const {
    return arrays_->gradient(0).narrow(0, extent.begin, extent.size).view(spec_.type());
  }

  void Allocate() {
    if (arrays_) return;
    arrays_ = std::make_unique<DeviceArrays>(spec_, device_);
    // The allocator may have reused blocks that the compute stream is still working on.
    for (const c10::Stream& side : {collectives_, to_device_}) Follow(side, Compute());
  }

  // Makes what has arrived on the first device ready for the compute stream of each.
  void Broadcast() {
    Follow(collectives_, to_device_);
    if (collective_) {
      const c10::StreamGuard guard(collectives_);
      collective_->Broadcast(arrays_->weights(), 0);
    }
    Follow(Compute(), collectives_);
  }

  const GroupSpec spec_;
  const c10::Device device_;
  std::unique_ptr<const DeviceArrays> arrays_;
  // Null on all but the first device.
  const std::unique_ptr<HostArrays> host_;
  const c10::Stream collectives_;
  const c10::Stream to_host_;
  const c10::Stream to_device_;
  // For each bucket, when its copy has reached the host.
  std::vector<c10::Event> on_host_;
  const std::unique_ptr<Collective> collective_;
  // How many of this attempt's buckets the collective has been given.
  int summed_ = 0;
  bool stays_ = false;
  // What Adopt was last told.
  bool pushed_ = false;
};

}  // namespace

std::shared_ptr<DeviceGroup> MakeGpuGroup(const GroupSpec& spec, const GpuRuntime& runtime,
                                          c10::Device device,
                                          std::unique_ptr<Collective> collective) {
  return {new GpuGroup(spec, runtime, device, std::move(collective)), [device](GpuGroup* group) {
            // After a fault of the GPU, every call throws, and nothing will reuse the memory.
            Guard([&] {
              // The last owner may be a thread that has never used the GPU. Freeing from there
              // would make a context on GPU 0.
              const c10::DeviceGuard guard(device);
              const std::unique_ptr<GpuGroup> owned(group);
              owned->Drain();
            }).IgnoreError();
          }};
}

}  // namespace gradsum
