#include <memory>
#include <string>

#include <ATen/Context.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>

#include "worker/devices/cuda/communicator.h"
#include "worker/devices/cuda/cuda_group.h"
#include "worker/devices/gpu_runtime.h"

namespace gradsum {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(c10::DeviceIndex gpu) : gpu_(gpu) {
    // In this order, so that no context is made on GPU 0.
    c10::cuda::set_device(gpu, /*force=*/true);
    at::globalContext().lazyInitDevice(c10::kCUDA);
  }

  c10::Device device() const override { return {c10::kCUDA, gpu_}; }
  Memory ReadMemory() const override {
    size_t free = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    return {static_cast<int64_t>(total - free), static_cast<int64_t>(total)};
  }
  std::string MakeRendezvous() override { return Communicator::NewId(); }
  std::shared_ptr<DeviceGroup> Join(const GroupSpec& spec) override {
    return MakeCudaGroup(spec, gpu_);
  }

 private:
  const c10::DeviceIndex gpu_;
};

absl::StatusOr<int> VisibleGpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) return count;
  return absl::NotFoundError("CUDA " + std::to_string(CUDART_VERSION / 1000) + " says \"" +
                             cudaGetErrorString(error) + "\"");
}

std::unique_ptr<Backend> Open(int gpu) { return std::make_unique<CudaBackend>(gpu); }

}  // namespace

extern "C" const GpuRuntime kGradsumGpuRuntime = {VisibleGpus, Open};

}  // namespace gradsum
