#include "worker/devices/cuda/cuda_group.h"

#include <chrono>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "common/tensor/wrap.h"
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

// The port's arrays again, in pinned memory that a shard on this host can map too.
class HostArrays : public PortArrays {
 public:
  explicit HostArrays(const Shape& shape) : PortArrays(shape, NewFile()) {
    const MutableBytes bytes = memory()->bytes();
    C10_CUDA_CHECK(cudaHostRegister(bytes.data(), bytes.size(), cudaHostRegisterPortable));
  }
  HostArrays(const HostArrays&) = delete;
  HostArrays& operator=(const HostArrays&) = delete;
  ~HostArrays() { cudaHostUnregister(memory()->bytes().data()); }

 private:
  static UniqueFd NewFile() {
    absl::StatusOr<UniqueFd> file = NewMemoryFile();
    if (!file.ok()) throw std::runtime_error(std::string(file.status().message()));
    return *std::move(file);
  }
};

void CopyAsync(const at::Tensor& to, const at::Tensor& from, const CUDAStream& stream) {
  C10_CUDA_CHECK(cudaMemcpyAsync(to.data_ptr(), from.const_data_ptr(), to.nbytes(),
                                 cudaMemcpyDefault, stream));
}

class CudaGroup final : public DeviceGroup {
 public:
  CudaGroup(const GroupSpec& spec, c10::DeviceIndex gpu)
      : gpu_(gpu),
        buckets_(spec.buckets),
        arrays_({spec.size, spec.rank == 0 ? spec.wire : Format::kFloat32}, {c10::kCUDA, gpu}),
        gradient_(arrays_.gradient(0)),
        weights_(arrays_.weights()),
        coder_(arrays_),
        host_(spec.rank == 0 ? std::make_unique<HostArrays>(arrays_.shape()) : nullptr),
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
    nccl_->Reduce(gradient_.mutable_data_ptr<float>(), buckets_.empty() ? 1 : buckets_[0].size,
                  collectives_);
    nccl_->Broadcast(weights_.mutable_data_ptr<float>(), spec.size, collectives_);
    Follow(to_device_, collectives_);
  }

  at::Tensor BeginGradient() override {
    // A dropped attempt's buckets may still be on their way.
    Follow(Compute(), collectives_);
    Follow(Compute(), to_host_);
    reduced_ = 0;
    return gradient_;
  }

  void Contribute(int bucket, Cargo cargo) override {
    const c10::cuda::CUDAGuard guard(gpu_);
    const Extent extent = buckets_[bucket];
    Follow(collectives_, Compute());
    if (nccl_ && std::exchange(reduced_, bucket + 1) == bucket) {
      nccl_->Reduce(gradient_.mutable_data_ptr<float>() + extent.begin, extent.size, collectives_);
    }
    if (!host_ || cargo == Cargo::kNothing) return;
    Follow(to_host_, collectives_);
    const c10::cuda::CUDAStreamGuard encoding(to_host_);
    const Format format = cargo == Cargo::kWeights ? Format::kFloat32 : arrays_.shape().wire;
    coder_.Encode(extent, format);
    CopyAsync(host_->Outgoing(extent, format), arrays_.Outgoing(extent, format), to_host_);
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

  std::shared_ptr<SharedMemory> memory() const override { return host_->memory(); }

  Bytes Outgoing(int bucket, Extent chunk, Format format) override {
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
    return MemoryOf(host_->Outgoing(chunk, format));
  }

  MutableBytes Incoming(Extent chunk, Format format) override {
    return MemoryOf(host_->Incoming(chunk, format));
  }

  void Arrived(Extent chunk, Format format) override {
    const c10::cuda::CUDAStreamGuard guard(to_device_);
    CopyAsync(arrays_.Incoming(chunk, format), host_->Incoming(chunk, format), to_device_);
    coder_.Arrived(chunk, format);
  }

  void Adopt(bool as_update) override {
    const c10::cuda::CUDAStreamGuard guard(to_device_);
    // The residual may still be in use for a dropped attempt.
    Follow(to_device_, to_host_);
    coder_.Adopt(as_update);
  }

  void Abort() override {
    if (nccl_) nccl_->Abort();
  }

 private:
  CUDAStream Compute() const { return c10::cuda::getCurrentCUDAStream(gpu_); }

  const c10::DeviceIndex gpu_;
  const std::vector<Extent> buckets_;
  const PortArrays arrays_;
  const at::Tensor gradient_;
  const at::Tensor weights_;
  PortCoder coder_;
  // Only the first device has them.
  const std::unique_ptr<HostArrays> host_;
  const CUDAStream collectives_;
  const CUDAStream to_host_;
  const CUDAStream to_device_;
  std::vector<at::cuda::CUDAEvent> on_host_;
  std::optional<Communicator> nccl_;
  // How many of this attempt's buckets NCCL has been given.
  int reduced_ = 0;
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
