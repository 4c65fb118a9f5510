#include "worker/trainer/device_loop.h"

#include <algorithm>
#include <cstdlib>

#include <ATen/Context.h>

#include "common/base/process_setup.h"
#include "common/codec/wire_formats.h"
#include "common/protocol/protocol.h"
#include "common/tensor/compute_threads.h"
#include "common/tensor/guard.h"
#include "worker/model/load_workload.h"
#include "worker/model/starting_weights.h"
#include "worker/trainer/trainer.h"

namespace gradsum {
namespace {

// Not with warn_only, under which attention on a GPU keeps its unrepeatable backward.
void UseDeterministicKernels() {
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

class Device {
 public:
  Device(StreamToAgent& agent, const TaskRegistry& tasks, const AgentAccess& access)
      : agent_(agent), tasks_(tasks), access_(access) {}

  void Obey(const v1::DeviceOrder& order) {
    v1::DeviceEvent answer;
    if (order.has_load()) {
      *answer.mutable_loaded() = Load(order.load());
    } else if (order.has_setup()) {
      SetUp(order.setup());
      answer.mutable_done();
    } else {
      return trainer_->Obey(order);
    }
    agent_.Write(answer);
  }

  void GiveUp(const v1::DeviceOrder& order) {
    if (trainer_) trainer_->GiveUp(order);
  }

 private:
  v1::DeviceLoaded Load(const v1::DeviceLoad& load) {
    spec_.rank = load.rank();
    spec_.devices = load.devices_size();
    spec_.wire = FormatOf(load.job().wire());
    backend_ = OpenBackend({load.devices().begin(), load.devices().end()}, load.rank());
    UseComputeThreads(load.threads());
    if (load.job().deterministic()) UseDeterministicKernels();
    const c10::Device device = backend_->device();
    std::unique_ptr<Workload> workload = LoadWorkload(load.job(), tasks_, device, load.loaders());
    const std::string warning = LoadStartingWeights(load.job(), *workload);
    // From here on the job's step timeout applies.
    v1::DeviceEvent built;
    built.mutable_progress();
    agent_.Write(built);
    trainer_ = std::make_unique<Trainer>(load, std::move(workload), *backend_, agent_);
    v1::DeviceLoaded loaded;
    *loaded.mutable_description() = trainer_->Describe();
    if (spec_.rank == 0) {
      loaded.mutable_description()->set_init_checksum(StartingWeightsChecksum(load.job()));
    }
    if (!warning.empty()) loaded.mutable_description()->add_warnings(warning);
    if (spec_.rank == 0 && spec_.devices > 1) loaded.set_rendezvous(backend_->MakeRendezvous());
    return loaded;
  }

  void SetUp(const v1::DeviceSetup& setup) {
    const Layout layout = ValueOrThrow(Layout::Create(setup.partition()));
    // A model may be all tables, but memory can't be shared or pinned if there is none.
    spec_.size = std::max<int64_t>(layout.size(), 1);
    spec_.buckets = layout.Buckets(setup.bucket_size(), spec_.devices);
    spec_.rendezvous = setup.rendezvous();
    spec_.sums_only = layout.sums_only();
    spec_.holds_doubles = layout.holds_doubles();
    const std::shared_ptr<DeviceGroup> group = backend_->Join(spec_);
    const DeviceBarrier barrier =
        access_.barrier ? *access_.barrier
                        : ValueOrThrow(DeviceBarrier::Map(
                              ValueOrThrow(OpenMemoryFile(setup.barrier())), spec_.devices));
    trainer_->Attach(setup, layout, group, barrier, access_.workers);
    ReuseLargeBlocks();
    if (access_.on_staging) access_.on_staging(group);
  }

  StreamToAgent& agent_;
  const TaskRegistry& tasks_;
  const AgentAccess& access_;
  GroupSpec spec_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Trainer> trainer_;
};

}  // namespace

void RunDevice(StreamToAgent& agent, const TaskRegistry& tasks, const AgentAccess& access) {
  Device device(agent, tasks, access);
  bool failed = false;
  for (v1::DeviceOrder order; agent.Read(order);) {
    // After a failure the device only waits for the end, so the agent hears of no second cause. But
    // it may hold the only copy of the steps before.
    if (failed && !order.has_snapshot_request()) continue;
    const absl::Status status = Guard([&] { device.Obey(order); });
    if (status.ok()) continue;
    failed = true;
    v1::DeviceEvent event;
    *event.mutable_failure() = ToOutcome(status);
    agent.Write(event);
    Guard([&] { device.GiveUp(order); }).IgnoreError();
  }
}

}  // namespace gradsum
