#include "worker/devices/cuda/cuda_group.h"

#include <chrono>
#include <optional>
#include <stdexcept>
#include <thread>

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "worker/devices/cuda/communicator.h"

namespace gradsum {
namespace {

using c10::cuda::CUDAStream;

// Every device has queued a bucket's work before anyone waits for it, so only a fault takes long.
constexpr std::chrono::minutes kBucketDeadline(10);
constexpr std::chrono::microseconds kPollInterval(20);

// Later work on `follower` waits for what is on `leader` now. The host doesn't wait.
void Follow(const CUDAStream& follower, const CUDAStream& leader) {
  at::cuda::CUDAEvent event;
  event.record(leader);
  event.block(follower);
}

// LibTorch's pinned allocator would round the size up to a power of two.
class PinnedFloats {
 public:
  explicit PinnedFloats(int64_t count) {
    if (count == 0) return;
    C10_CUDA_CHECK(cudaHostAlloc(&memory_, count * sizeof(float), cudaHostAllocPortable));
  }
  PinnedFloats(const PinnedFloats&) = delete;
  PinnedFloats& operator=(const PinnedFloats&) = delete;
  ~PinnedFloats() { cudaFreeHost(memory_); }

  float* data() const { return static_cast<float*>(memory_); }

 private:
  void* memory_ = nullptr;
};

class CudaGroup final : public DeviceGroup {
 public:
  CudaGroup(const GroupSpec& spec, c10::DeviceIndex gpu)
      : gpu_(gpu),
        first_(spec.rank == 0),
        buckets_(spec.buckets),
        gradient_(at::empty({spec.size}, at::TensorOptions({c10::kCUDA, gpu}).dtype(at::kFloat))),
        weights_(at::empty({spec.size}, gradient_.options())),
        host_gradient_(first_ ? spec.size : 0),
        host_weights_(first_ ? spec.size : 0),
        collectives_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, gpu)),
        to_host_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, gpu)),
        to_device_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, gpu)),
        on_host_(buckets_.size()) {
    // The allocator may have reused blocks that the compute stream is still working on.
    Follow(to_device_, Compute());
    if (spec.devices == 1) return;
    nccl_.emplace(spec.rendezvous, spec.rank, spec.devices);
    // NCCL connects on first use, in a call that blocks and can't be aborted. Here every device is
    // sure to make that call.
    Follow(collectives_, Compute());
    nccl_->Reduce(gradient_.mutable_data_ptr<float>(), buckets_[0].size, collectives_);
    nccl_->Broadcast(weights_.mutable_data_ptr<float>(), spec.size, collectives_);
    Follow(to_device_, collectives_);
  }

  at::Tensor BeginGradient() override {
    // A dropped attempt's buckets may still be on their way.
    Follow(Compute(), collectives_);
    Follow(Compute(), to_host_);
    return gradient_;
  }

  void Contribute(int bucket) override {
    const c10::cuda::CUDAGuard guard(gpu_);
    const Extent extent = buckets_[bucket];
    float* values = gradient_.mutable_data_ptr<float>() + extent.begin;
    Follow(collectives_, Compute());
    if (nccl_) nccl_->Reduce(values, extent.size, collectives_);
    if (!first_) return;
    Follow(to_host_, collectives_);
    C10_CUDA_CHECK(cudaMemcpyAsync(host_gradient_.data() + extent.begin, values,
                                   extent.size * sizeof(float), cudaMemcpyDeviceToHost, to_host_));
    on_host_[bucket].record(to_host_);
  }

  void LoadWeights(const std::function<void(const at::Tensor&)>& load) override {
    Follow(collectives_, to_device_);
    Follow(collectives_, Compute());
    if (nccl_) nccl_->Broadcast(weights_.mutable_data_ptr<float>(), weights_.numel(), collectives_);
    Follow(Compute(), collectives_);
    load(weights_);
    Follow(to_device_, Compute());
  }

  absl::Span<const float> Sum(int bucket, Extent chunk) override {
    const c10::cuda::CUDAGuard guard(gpu_);
    const auto deadline = std::chrono::steady_clock::now() + kBucketDeadline;
    // Polled, because a blocking wait would never see NCCL's asynchronous errors.
    while (!on_host_[bucket].query()) {
      if (nccl_) nccl_->CheckHealth();
      if (std::chrono::steady_clock::now() > deadline) {
        throw std::runtime_error("the GPUs did not finish summing a gradient in 10 minutes");
      }
      std::this_thread::sleep_for(kPollInterval);
    }
    return absl::MakeConstSpan(host_gradient_.data() + chunk.begin, chunk.size);
  }

  float* staging() override { return host_weights_.data(); }

  void Staged(Extent chunk) override {
    const c10::cuda::CUDAGuard guard(gpu_);
    C10_CUDA_CHECK(cudaMemcpyAsync(weights_.mutable_data_ptr<float>() + chunk.begin,
                                   host_weights_.data() + chunk.begin, chunk.size * sizeof(float),
                                   cudaMemcpyHostToDevice, to_device_));
  }

  void Abort() override {
    if (nccl_) nccl_->Abort();
  }

 private:
  CUDAStream Compute() const { return c10::cuda::getCurrentCUDAStream(gpu_); }

  const c10::DeviceIndex gpu_;
  const bool first_;
  const std::vector<Extent> buckets_;
  const at::Tensor gradient_;
  const at::Tensor weights_;
  const PinnedFloats host_gradient_;
  const PinnedFloats host_weights_;
  const CUDAStream collectives_;
  const CUDAStream to_host_;
  const CUDAStream to_device_;
  std::vector<at::cuda::CUDAEvent> on_host_;
  std::optional<Communicator> nccl_;
};

}  // namespace

std::shared_ptr<DeviceGroup> MakeCudaGroup(const GroupSpec& spec, c10::DeviceIndex gpu) {
  // The last owner may be a thread that has never used CUDA. Freeing from there would make a
  // context on GPU 0.
  return {new CudaGroup(spec, gpu), [gpu](CudaGroup* group) {
            const c10::cuda::CUDAGuard guard(gpu);
            delete group;
          }};
}

}  // namespace gradsum
