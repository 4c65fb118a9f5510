#include "worker/devices/gpu_usage.h"

#include <algorithm>
#include <functional>
#include <map>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/escaping.h>

#include "common/base/status.h"
#include "worker/devices/driver_library.h"

namespace gradsum {
namespace {

using driver::Library;
using driver::NvmlDevice;
using driver::NvmlProcess;

// Only CUDA knows its own numbering, which follows CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
absl::StatusOr<std::string> UuidOf(int gpu) {
  const Library cuda(driver::kCudaLibrary);
  int device = 0;
  driver::CudaUuid uuid = {};
  GRADSUM_RETURN_IF_ERROR(cuda.Call(driver::kCudaInit, 0U));
  GRADSUM_RETURN_IF_ERROR(cuda.Call(driver::kCudaGetDevice, &device, gpu));
  GRADSUM_RETURN_IF_ERROR(cuda.Call(driver::kCudaGetUuid, &uuid, device));
  std::string text = absl::BytesToHexString({reinterpret_cast<char*>(uuid.bytes), sizeof(uuid)});
  for (const int dash : {8, 13, 18, 23}) text.insert(dash, 1, '-');
  return text;
}

std::vector<GpuUsage::Holder> HoldersOf(const Library& nvml, NvmlDevice* device) {
  // A process that both computes and draws is in two lists, with all of its memory in each.
  std::map<unsigned, uint64_t> bytes_by_pid;
  for (const auto& list : driver::kNvmlGetProcesses) {
    std::vector<NvmlProcess> processes;
    unsigned count = 0;
    absl::Status listed = nvml.Call(list, device, &count, processes.data());
    for (int retries = 0; absl::IsOutOfRange(listed) && retries < 3; ++retries) {
      count += 16;  // More may start in between.
      processes.resize(count);
      listed = nvml.Call(list, device, &count, processes.data());
    }
    processes.resize(listed.ok() ? count : 0);
    for (const NvmlProcess& process : processes) {
      const bool known = process.bytes != 0 && process.bytes != driver::kNvmlNotAvailable;
      if (known && process.pid != 0) bytes_by_pid[process.pid] = process.bytes;
    }
  }
  std::vector<GpuUsage::Holder> holders;
  holders.reserve(bytes_by_pid.size());
  for (const auto& [pid, bytes] : bytes_by_pid) holders.push_back({pid, bytes});
  std::ranges::stable_sort(holders, std::greater(), &GpuUsage::Holder::bytes);
  return holders;
}

}  // namespace

absl::StatusOr<GpuUsage> QueryGpuUsage(int gpu) {
  GRADSUM_ASSIGN_OR_RETURN(const std::string uuid, UuidOf(gpu));
  const Library nvml(driver::kNvmlLibrary);
  GRADSUM_RETURN_IF_ERROR(nvml.Call(driver::kNvmlInit));
  const absl::Cleanup shut_down = [&] { nvml.Call(driver::kNvmlShutdown).IgnoreError(); };

  NvmlDevice* device = nullptr;
  const auto find = [&](const char* kind) {
    return nvml.Call(driver::kNvmlGetDevice, (kind + uuid).c_str(), &device);
  };
  if (absl::Status whole = find("GPU-"); !whole.ok() && !find("MIG-").ok()) return whole;

  driver::NvmlMemory memory;
  GRADSUM_RETURN_IF_ERROR(nvml.Call(driver::kNvmlGetMemory, device, &memory));
  if (memory.total == 0) return absl::UnavailableError("NVML reports no memory at all");
  char name[driver::kNvmlNameBytes] = {};
  const bool named = nvml.Call(driver::kNvmlGetName, device, name, driver::kNvmlNameBytes).ok();
  return GpuUsage{.name = named ? name : "",
                  .total_bytes = memory.total,
                  .free_bytes = memory.free,
                  .used_bytes = memory.used,
                  .holders = HoldersOf(nvml, device)};
}

}  // namespace gradsum
