#include <memory>
#include <string>

#include <ATen/Context.h>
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
  std::string MakeRendezvous() override { return Communicator::NewId(); }
  std::shared_ptr<DeviceGroup> Join(const GroupSpec& spec) override {
    return MakeCudaGroup(spec, gpu_);
  }

 private:
  const c10::DeviceIndex gpu_;
};

}  // namespace

extern "C" const GpuRuntime kGradsumGpuRuntime = {
    .visible_gpus = []() -> int { return c10::cuda::device_count(); },
    .open = [](int gpu) -> std::unique_ptr<Backend> { return std::make_unique<CudaBackend>(gpu); },
};

}  // namespace gradsum
