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

class GpuGroup final : public DeviceGroup {
 public:
  GpuGroup(const GroupSpec& spec, const GpuRuntime& runtime, c10::Device device,
           std::unique_ptr<Collective> collective)
      : device_(device),
        buckets_(spec.buckets),
        arrays_({spec.size, spec.rank == 0 ? spec.wire : Format::kFloat32}, device),
        gradient_(arrays_.gradient(0)),
        weights_(arrays_.weights()),
        encoder_(MakeWorkerEncoder(arrays_)),
        host_(spec.rank == 0 ? std::make_unique<HostArrays>(arrays_.shape(), runtime) : nullptr),
        collectives_(SideStream(device, /*high_priority=*/true)),
        to_host_(SideStream(device)),
        to_device_(SideStream(device)),
        collective_(std::move(collective)) {
    for (size_t i = 0; i < buckets_.size(); ++i) on_host_.emplace_back(device.type());
    // The allocator may have reused blocks that the compute stream is still working on.
    Follow(collectives_, Compute());
    if (collective_) {
      // NCCL connects on first use, in a call that blocks and can't be aborted. Here every device
      // is sure to make that call.
      const c10::StreamGuard guard(collectives_);
      collective_->Sum(gradient_.narrow(0, 0, buckets_.empty() ? 1 : buckets_[0].size), 0);
      collective_->Broadcast(weights_, 0);
    }
    Follow(to_device_, collectives_);
  }

  // The arrays go back to the allocator, which knows only of the compute stream.
  void Drain() const {
    for (const c10::Stream& side : {collectives_, to_host_, to_device_}) Follow(Compute(), side);
  }

  at::Tensor BeginGradient() override {
    // A dropped attempt's buckets may still be on their way.
    Follow(Compute(), collectives_);
    Follow(Compute(), to_host_);
    summed_ = 0;
    return gradient_;
  }

  bool MayWaitForOtherDevices() const override { return collective_ != nullptr; }

  void Contribute(int bucket, Payload payload) override {
    const Extent extent = buckets_[bucket];
    const c10::DeviceGuard guard(device_);
    Follow(collectives_, Compute());
    if (collective_ && std::exchange(summed_, bucket + 1) == bucket) {
      const c10::StreamGuard summing(collectives_);
      collective_->Sum(gradient_.narrow(0, extent.begin, extent.size), 0);
    }
    if (!host_ || payload == Payload::kNothing) return;
    Follow(to_host_, collectives_);
    const c10::StreamGuard encoding(to_host_);
    const Format format = payload == Payload::kWeights ? Format::kFloat32 : arrays_.shape().wire;
    if (format != Format::kFloat32) encoder_->EncodeGradient(extent);
    host_->Outgoing(extent, format).copy_(arrays_.Outgoing(extent, format), /*non_blocking=*/true);
    on_host_[bucket].record(to_host_);
  }

  void LoadWeights(const std::function<void(const at::Tensor&)>& load) override {
    Follow(collectives_, to_device_);
    if (collective_) {
      const c10::StreamGuard guard(collectives_);
      collective_->Broadcast(weights_, 0);
    }
    Follow(Compute(), collectives_);
    load(weights_);
    // The next weights must not arrive, by a copy or a collective, while `weights_` is being read.
    Follow(to_device_, Compute());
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
    const c10::StreamGuard guard(to_device_);
    arrays_.Incoming(chunk, format).copy_(host_->Incoming(chunk, format), /*non_blocking=*/true);
    encoder_->Arrived(chunk);
  }

  void Adopt(bool as_update) override {
    const c10::StreamGuard guard(to_device_);
    // The residual may still be in use for a dropped attempt.
    Follow(to_device_, to_host_);
    encoder_->Adopt(as_update);
  }

  void Abort() override {
    if (collective_) collective_->Abort();
  }

 private:
  c10::Stream Compute() const { return CurrentStream(device_); }

  const c10::Device device_;
  const std::vector<Extent> buckets_;
  const StagingArrays arrays_;
  const at::Tensor gradient_;
  const at::Tensor weights_;
  const std::unique_ptr<WorkerEncoder> encoder_;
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
