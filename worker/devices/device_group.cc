#include "worker/devices/device_group.h"

#include <ATen/ops/empty.h>

#include "common/tensor/guard.h"
#include "worker/devices/cpu_backend.h"
#include "worker/devices/gpu_runtime.h"

namespace gradsum {
namespace {

// On a GPU, the shard's kernels go on the same default stream as the model's, which orders them.
class LoneGroup final : public DeviceGroup {
 public:
  LoneGroup(int64_t size, c10::Device device)
      : gradient_(at::empty({size}, at::TensorOptions(device).dtype(at::kFloat))),
        staging_(at::empty({size}, gradient_.options())) {}

  at::Tensor BeginGradient() override { return gradient_; }
  void LoadWeights(const std::function<void(const at::Tensor&)>& load) override { load(staging_); }

  absl::Span<const float> Sum(int /*bucket*/, Extent chunk) override {
    return absl::MakeConstSpan(gradient_.const_data_ptr<float>() + chunk.begin, chunk.size);
  }
  float* staging() override { return staging_.mutable_data_ptr<float>(); }

 private:
  const at::Tensor gradient_;
  const at::Tensor staging_;
};

}  // namespace

std::unique_ptr<Backend> OpenBackend(int gpu) {
  if (gpu < 0) return MakeCpuBackend();
  const absl::StatusOr<const GpuRuntime*> runtime = LoadGpuRuntime();
  ThrowIfError(runtime.status());
  return (*runtime)->open(gpu);
}

std::shared_ptr<DeviceGroup> MakeLoneGroup(int64_t size, c10::Device device) {
  return std::make_shared<LoneGroup>(size, device);
}

}  // namespace gradsum
