// A libnvidia-ml.so.1 that describes the GPUs in FAKE_GPUS. It has no MPS list, like an old driver.

#include <cstdio>
#include <utility>

#include "tests/worker/devices/fake_driver/fake_gpus.h"
#include "worker/devices/driver_api.h"

namespace gradsum::test {
namespace {

constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;
constexpr int kLibraryMismatch = 18;
constexpr int kVersionMismatch = 25;
constexpr uint64_t kReservedMebibytes = 300;

std::vector<FakeGpu> gpus;

int ListProcesses(const std::vector<FakeGpu::Process>& processes, unsigned* count,
                  driver::NvmlProcess* list) {
  if (std::exchange(*count, processes.size()) < processes.size()) {
    return driver::kNvmlInsufficientSize;
  }
  for (const auto& [pid, mebibytes] : processes) {
    *list++ = {pid, mebibytes < 0 ? driver::kNvmlNotAvailable : mebibytes << 20};
  }
  return driver::kSuccess;
}

}  // namespace

extern "C" int nvmlInit_v2() {
  if (std::getenv("FAKE_NVML_MISMATCH") != nullptr) return kLibraryMismatch;
  gpus = ReadFakeGpus();
  return driver::kSuccess;
}

extern "C" int nvmlShutdown() {
  gpus.clear();
  return driver::kSuccess;
}

extern "C" int nvmlDeviceGetHandleByUUID(const char* uuid, FakeGpu** device) {
  for (FakeGpu& gpu : gpus) {
    if (gpu.uuid != uuid) continue;
    *device = &gpu;
    return driver::kSuccess;
  }
  return kNotFound;
}

extern "C" int nvmlDeviceGetName(FakeGpu* /*gpu*/, char* name, unsigned size) {
  std::snprintf(name, size, "NVIDIA GeForce RTX 3090");
  return driver::kSuccess;
}

extern "C" int nvmlDeviceGetMemoryInfo_v2(FakeGpu* gpu, driver::NvmlMemory* memory) {
  if (memory->version != driver::NvmlMemory().version) return kVersionMismatch;
  if (gpu->total_mebibytes == 0) return kNotSupported;
  memory->total = gpu->total_mebibytes << 20;
  memory->reserved = kReservedMebibytes << 20;
  memory->free = gpu->free_mebibytes << 20;
  memory->used = memory->total - memory->reserved - memory->free;
  return driver::kSuccess;
}

extern "C" int nvmlDeviceGetComputeRunningProcesses_v2(FakeGpu* gpu, unsigned* count,
                                                       driver::NvmlProcess* list) {
  return ListProcesses(gpu->processes, count, list);
}

// The first process also draws.
extern "C" int nvmlDeviceGetGraphicsRunningProcesses_v2(FakeGpu* gpu, unsigned* count,
                                                        driver::NvmlProcess* list) {
  const auto first = gpu->processes.begin();
  return ListProcesses({first, first + (gpu->processes.empty() ? 0 : 1)}, count, list);
}

}  // namespace gradsum::test
