#include "worker/devices/device_group.h"

#include <unistd.h>

#include <fstream>
#include <utility>

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/empty_like.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <torch/version.h>

#include "common/base/log.h"
#include "common/codec/encoders.h"
#include "common/tensor/guard.h"
#include "common/tensor/wrap.h"
#include "worker/collective/host_collective.h"
#include "worker/devices/gpu_group.h"

namespace gradsum {
namespace {

class PlainGroup final : public DeviceGroup {
 public:
  PlainGroup(StagingArrays arrays, GroupSpec spec)
      : arrays_(std::move(arrays)),
        spec_(std::move(spec)),
        encoder_(spec_.rank == 0 ? MakeWorkerEncoder(arrays_) : nullptr) {}

  at::Tensor BeginGradient(bool /*stays*/) override { return arrays_.gradient(spec_.rank); }
  bool HasOtherDevices() const override { return spec_.devices > 1; }
  void LoadWeights(const std::function<void(const at::Tensor&)>& load) override {
    load(arrays_.weights());
  }

  at::Tensor LoadSum(bool pulled) override {
    const at::Tensor& own = arrays_.gradient(spec_.rank);
    // The next pull brings nothing before this device has made its update.
    if (pulled) return HasOtherDevices() ? own.copy_(arrays_.weights()) : arrays_.weights();
    if (!HasOtherDevices()) return own;
    // The other devices read `own` meanwhile.
    if (!kept_sum_.defined()) kept_sum_ = at::empty_like(own);
    const at::Tensor numbers = kept_sum_.copy_(arrays_.gradient(0)).view(spec_.type());
    for (int rank = 1; rank < spec_.devices; ++rank) {
      numbers.add_(arrays_.gradient(rank).view(spec_.type()));
    }
    return kept_sum_;
  }

  std::shared_ptr<SharedMemory> memory() const override { return arrays_.memory(); }

  Bytes Outgoing(int /*bucket*/, Extent chunk, Format format) override {
    const auto part = [&](int rank) {
      return arrays_.gradient(rank).narrow(0, chunk.begin, chunk.size).view(spec_.type());
    };
    for (int rank = 1; rank < arrays_.shape().gradients; ++rank) part(0).add_(part(rank));
    if (format != Format::kFloat32) encoder_->EncodeGradient(chunk);
    return MemoryOf(arrays_.Outgoing(chunk, format));
  }
  MutableBytes Incoming(Extent chunk, Format format) override {
    return MemoryOf(arrays_.Incoming(chunk, format));
  }
  void Arrived(Extent chunk) override {
    if (!spec_.sums_only) encoder_->Arrived(chunk);
  }
  void Adopt(bool as_update) override {
    spec_.sums_only ? encoder_->AdoptSum(as_update) : encoder_->Adopt(as_update);
  }

 private:
  const StagingArrays arrays_;
  const GroupSpec spec_;
  const std::unique_ptr<WorkerEncoder> encoder_;
  at::Tensor kept_sum_;
};

// CPU devices, which share one block of memory: the staged weights, then a gradient each. The
// messages that tell the agent of a bucket are all the synchronization that it needs.
class CpuBackend final : public Backend {
 public:
  c10::Device device() const override { return c10::kCPU; }

  DeviceMemory ReadMemory() const override {
    int64_t mapped = 0;
    int64_t resident = 0;
    std::ifstream("/proc/self/statm") >> mapped >> resident;
    const int64_t page = sysconf(_SC_PAGESIZE);
    return {resident * page, sysconf(_SC_PHYS_PAGES) * page};
  }

  std::string Kind() const override {
    std::ifstream facts("/proc/cpuinfo");
    std::string model;
    while (std::getline(facts, model) && !model.starts_with("model name")) {
    }
    return absl::StrCat(model, at::get_cpu_capability(), at::get_num_threads(), TORCH_VERSION);
  }

  std::string MakeRendezvous() override {
    file_ = ValueOrThrow(NewMemoryFile());
    return PathOfMemoryFile(file_);
  }

  std::shared_ptr<DeviceGroup> Join(const GroupSpec& spec) override {
    UniqueFd file =
        ValueOrThrow(spec.devices == 1 ? NewMemoryFile() : OpenMemoryFile(spec.rendezvous));
    return MakePlainGroup(StagingArrays({spec.size, spec.wire, spec.devices}, std::move(file)),
                          spec);
  }

 private:
  UniqueFd file_;
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(const GpuRuntime& runtime, const Devices& gpus, int rank)
      : runtime_(runtime), gpu_(gpus[rank]), device_(runtime.DeviceOf(gpus[rank])) {
    runtime.Open(gpus[rank]);
    if (gpus.size() == 1) return;
    interconnect_ = runtime.InterconnectFor(gpus);
    if (interconnect_) return;
    interconnect_ = MakeHostInterconnect();
    if (rank == 0) {
      LogInfo("these GPUs are parts of a card, so they sum gradients through host memory");
    }
  }

  c10::Device device() const override { return device_; }
  DeviceMemory ReadMemory() const override { return runtime_.ReadMemory(); }
  // The memory tells the parts of a card apart, and cards whose name the driver won't give.
  std::string Kind() const override {
    return absl::StrCat(runtime_.QueryUsage(gpu_).value_or(GpuUsage()).name,
                        ReadMemory().total_bytes, TORCH_VERSION);
  }
  // The path of the host's arrays, and after a line break what the interconnect needs.
  std::string MakeRendezvous() override {
    file_ = ValueOrThrow(NewMemoryFile());
    return absl::StrCat(PathOfMemoryFile(file_), "\n", interconnect_->MakeRendezvous());
  }

  std::shared_ptr<DeviceGroup> Join(const GroupSpec& spec) override {
    if (!interconnect_) {
      return MakeGpuGroup(spec, runtime_, device_, ValueOrThrow(NewMemoryFile()), nullptr);
    }
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(spec.rendezvous, absl::MaxSplits('\n', 1));
    return MakeGpuGroup(spec, runtime_, device_, ValueOrThrow(OpenMemoryFile(parts.first)),
                        interconnect_->Connect(parts.second, spec.rank, spec.devices));
  }

 private:
  const GpuRuntime& runtime_;
  const int gpu_;
  const c10::Device device_;
  // Null if the worker has one GPU.
  std::unique_ptr<Interconnect> interconnect_;
  UniqueFd file_;
};

}  // namespace

std::unique_ptr<Backend> OpenBackend(const Devices& devices, int rank) {
  if (devices[rank] == kCpu) return std::make_unique<CpuBackend>();
  return std::make_unique<GpuBackend>(*ValueOrThrow(LoadGpuRuntime()), devices, rank);
}

std::shared_ptr<DeviceGroup> MakePlainGroup(StagingArrays arrays, const GroupSpec& spec) {
  return std::make_shared<PlainGroup>(std::move(arrays), spec);
}

}  // namespace gradsum
