#include "worker/devices/device_group.h"

#include <utility>

#include "common/codec/encoders.h"
#include "common/tensor/guard.h"
#include "common/tensor/wrap.h"
#include "worker/devices/cpu_backend.h"
#include "worker/devices/gpu_backend.h"

namespace gradsum {
namespace {

// On a GPU, the shard's kernels go on the same default stream as the model's, which orders them.
class PlainGroup final : public DeviceGroup {
 public:
  PlainGroup(StagingArrays arrays, int rank)
      : arrays_(std::move(arrays)),
        rank_(rank),
        encoder_(rank == 0 ? MakeWorkerEncoder(arrays_) : nullptr) {}

  at::Tensor BeginGradient() override { return arrays_.gradient(rank_); }
  void LoadWeights(const std::function<void(const at::Tensor&)>& load) override {
    load(arrays_.weights());
  }

  std::shared_ptr<SharedMemory> memory() const override { return arrays_.memory(); }

  Bytes Outgoing(int /*bucket*/, Extent chunk, Format format) override {
    const auto part = [&](int rank) {
      return arrays_.gradient(rank).narrow(0, chunk.begin, chunk.size);
    };
    for (int rank = 1; rank < arrays_.shape().gradients; ++rank) part(0).add_(part(rank));
    if (format != Format::kFloat32) encoder_->EncodeGradient(chunk);
    return MemoryOf(arrays_.Outgoing(chunk, format));
  }
  MutableBytes Incoming(Extent chunk, Format format) override {
    return MemoryOf(arrays_.Incoming(chunk, format));
  }
  void Arrived(Extent chunk, Format /*format*/) override { encoder_->Arrived(chunk); }
  void Adopt(bool as_update) override { encoder_->Adopt(as_update); }

 private:
  const StagingArrays arrays_;
  const int rank_;
  const std::unique_ptr<WorkerEncoder> encoder_;
};

}  // namespace

std::unique_ptr<Backend> OpenBackend(const Devices& devices, int rank) {
  if (devices[rank] == kCpu) return MakeCpuBackend();
  return MakeGpuBackend(*ValueOrThrow(LoadGpuRuntime()), devices, rank);
}

std::shared_ptr<DeviceGroup> MakePlainGroup(StagingArrays arrays, int rank) {
  return std::make_shared<PlainGroup>(std::move(arrays), rank);
}

}  // namespace gradsum
