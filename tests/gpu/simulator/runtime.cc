// Loading this library adds the device type "simgpu" to LibTorch.

#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include "tests/gpu/simulator/host_views.h"
#include "tests/gpu/simulator/kernels.h"
#include "tests/gpu/simulator/memory.h"
#include "worker/collective/host_collective.h"
#include "worker/devices/gpu_runtime.h"

namespace gradsum {
namespace simulator {
namespace {

// What a real GPU needs for a context. It keeps a small capacity from making a GPU count as full.
constexpr int64_t kContextBytes = int64_t{1} << 30;

// Has the worst of both real collectives. A call blocks until every rank has made it, but its work
// counts as queued on the stream, which neither the host nor another stream has waited for.
class StreamCollective final : public Collective {
 public:
  StreamCollective(std::unique_ptr<Collective> host, int rank)
      : host_(std::move(host)), rank_(rank) {}

  void Sum(const at::Tensor& values) override { host_->Sum(Use(values, /*written=*/true)); }
  void Gather(const at::Tensor& own, const at::Tensor& all) override {
    host_->Gather(Use(own, /*written=*/false), Use(all, /*written=*/true));
  }
  void ReduceScatter(const at::Tensor& all, const at::Tensor& own) override {
    host_->ReduceScatter(Use(all, /*written=*/false), Use(own, /*written=*/true));
  }
  void CheckHealth() override { host_->CheckHealth(); }
  void Abort() override { host_->Abort(); }

 private:
  static at::Tensor Use(const at::Tensor& tensor, bool written) {
    Touch(tensor, written ? Access::kWrite : Access::kRead, Enqueue(CurrentStream(tensor.device())),
          "a collective");
    return HostViews(tensor.device()).ViewOf(tensor);
  }

  const std::unique_ptr<Collective> host_;
  const int rank_;
};

class StreamInterconnect final : public Interconnect {
 public:
  std::string MakeRendezvous() override { return host_->MakeRendezvous(); }
  std::unique_ptr<Collective> Connect(const std::string& rendezvous, int rank, int ranks) override {
    return std::make_unique<StreamCollective>(host_->Connect(rendezvous, rank, ranks), rank);
  }

 private:
  const std::unique_ptr<Interconnect> host_ = MakeHostInterconnect();
};

class Runtime final : public GpuRuntime {
 public:
  absl::StatusOr<int> CountGpus() const override {
    if (CountDevices() > 0) return CountDevices();
    return absl::NotFoundError("no GPU is simulated");
  }
  absl::StatusOr<GpuUsage> QueryUsage(int gpu) const override {
    const uint64_t bytes = Capacity(DeviceOf(gpu)) + kContextBytes;
    return GpuUsage{.name = "simulated", .total_bytes = bytes, .free_bytes = bytes};
  }
  c10::Device DeviceOf(int gpu) const override {
    return {kDeviceType, static_cast<c10::DeviceIndex>(gpu)};
  }
  void Open(int gpu) const override {
    c10::impl::VirtualGuardImpl(kDeviceType).setDevice(DeviceOf(gpu));
    AllowOnly(DeviceOf(gpu));
  }
  DeviceMemory ReadMemory() const override {
    return {AllocatedBytes(CurrentDevice()) + kContextBytes,
            Capacity(CurrentDevice()) + kContextBytes};
  }
  std::shared_ptr<void> Pin(MutableBytes bytes) const override {
    return simulator::Pin(bytes.data(), bytes.size());
  }
  std::unique_ptr<Interconnect> InterconnectFor(const std::vector<int>& /*gpus*/) const override {
    return std::make_unique<StreamInterconnect>();
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return CountDevices() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return DeviceGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return at::detail::createCPUGenerator();
  }
  bool isPinnedPtr(const void* data) const override { return IsPinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return PinnedAllocator(); }
};

}  // namespace

TORCH_LIBRARY(simgpu, library) {
  c10::register_privateuse1_backend("simgpu");
  RegisterStreams();
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kDeviceType, DeviceAllocator());
  RegisterTensorOperators();
  RegisterKernels();
  RegisterAutocast();
  // For simulated_gpu.py.
  library.def("get_rng_state", [] { return DeviceGenerator().get_state(); });
  library.def("set_rng_state", [](const at::Tensor& state) { DeviceGenerator().set_state(state); });
  library.def("peak_bytes", [] { return PeakBytes(CurrentDevice()); });
  library.def("traffic", [] {
    const auto lock = Lock();
    const Traffic& traffic = TrafficSoFar();
    return std::tuple(traffic.host_syncs, traffic.bytes_to_host, traffic.bytes_to_device);
  });
  library.def("reset_peak", [] { ResetPeak(CurrentDevice()); });
}

}  // namespace simulator

const GpuRuntime* GradsumGpuRuntime() {
  static const simulator::Runtime runtime;
  return &runtime;
}

}  // namespace gradsum
