#include "worker/cuda/nvml_usage.h"

#include <dlfcn.h>

#include <algorithm>
#include <functional>
#include <map>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/escaping.h>
#include <cuda.h>
// Otherwise the header hides the older versions of its functions.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include "common/base/status.h"

namespace gradsum {
namespace {

// The driver's libraries come with the host, so they can't be linked, and may lack a function.
template <typename Function, typename... Arguments>
absl::Status Call(const char* library, const char* name, Arguments... arguments) {
  void* handle = dlopen(library, RTLD_LAZY);
  void* function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (function == nullptr) return absl::UnimplementedError(dlerror());
  const int code = reinterpret_cast<Function*>(function)(arguments...);
  if (code == 0) return absl::OkStatus();
  return {code == NVML_ERROR_INSUFFICIENT_SIZE ? absl::StatusCode::kOutOfRange
                                               : absl::StatusCode::kUnavailable,
          absl::StrCat(name, " failed with error ", code)};
}

constexpr char kCuda[] = "libcuda.so.1";
constexpr char kNvml[] = "libnvidia-ml.so.1";

#define GRADSUM_CALL(library, function, ...) \
  Call<decltype(function)>(library, #function __VA_OPT__(, ) __VA_ARGS__)

// Only CUDA knows its own numbering, which follows CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
absl::StatusOr<std::string> UuidOf(int gpu) {
  CUdevice device = 0;
  CUuuid uuid = {};
  GRADSUM_RETURN_IF_ERROR(GRADSUM_CALL(kCuda, cuInit, 0U));
  GRADSUM_RETURN_IF_ERROR(GRADSUM_CALL(kCuda, cuDeviceGet, &device, gpu));
  // Unlike the first version, _v2 gives a MIG instance its own UUID.
  GRADSUM_RETURN_IF_ERROR(GRADSUM_CALL(kCuda, cuDeviceGetUuid_v2, &uuid, device));
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid)});
  for (const int dash : {8, 13, 18, 23}) text.insert(dash, 1, '-');
  return text;
}

std::vector<GpuUsage::Holder> HoldersOf(nvmlDevice_t device) {
  // A process that both computes and draws is in two lists, with all of its memory in each.
  std::map<unsigned, uint64_t> bytes_by_pid;
  // Not _v3, whose struct had another size in some R535 drivers.
  for (const char* name :
       {"nvmlDeviceGetComputeRunningProcesses_v2", "nvmlDeviceGetGraphicsRunningProcesses_v2",
        "nvmlDeviceGetMPSComputeRunningProcesses_v2"}) {
    std::vector<nvmlProcessInfo_v2_t> processes;
    unsigned count = 0;
    const auto list = [&] {
      return Call<decltype(nvmlDeviceGetComputeRunningProcesses_v2)>(kNvml, name, device, &count,
                                                                     processes.data());
    };
    absl::Status listed = list();
    for (int retries = 0; absl::IsOutOfRange(listed) && retries < 3; ++retries) {
      count += 16;  // More may start in between.
      processes.resize(count);
      listed = list();
    }
    processes.resize(listed.ok() ? count : 0);
    for (const nvmlProcessInfo_v2_t& process : processes) {
      const uint64_t bytes = process.usedGpuMemory;
      const bool known = bytes != 0 && bytes != static_cast<uint64_t>(NVML_VALUE_NOT_AVAILABLE);
      if (known && process.pid != 0) bytes_by_pid[process.pid] = bytes;
    }
  }
  std::vector<GpuUsage::Holder> holders;
  holders.reserve(bytes_by_pid.size());
  for (const auto& [pid, bytes] : bytes_by_pid) holders.push_back({pid, bytes});
  std::ranges::stable_sort(holders, std::greater(), &GpuUsage::Holder::bytes);
  return holders;
}

}  // namespace

absl::StatusOr<GpuUsage> QueryNvmlUsage(int gpu) {
  GRADSUM_ASSIGN_OR_RETURN(const std::string uuid, UuidOf(gpu));
  GRADSUM_RETURN_IF_ERROR(GRADSUM_CALL(kNvml, nvmlInit_v2));
  const absl::Cleanup shut_down = [] { GRADSUM_CALL(kNvml, nvmlShutdown).IgnoreError(); };

  nvmlDevice_t device = nullptr;
  const auto find = [&](const char* kind) {
    return GRADSUM_CALL(kNvml, nvmlDeviceGetHandleByUUID, (kind + uuid).c_str(), &device);
  };
  if (absl::Status whole = find("GPU-"); !whole.ok() && !find("MIG-").ok()) return whole;

  nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
  GRADSUM_RETURN_IF_ERROR(GRADSUM_CALL(kNvml, nvmlDeviceGetMemoryInfo_v2, device, &memory));
  if (memory.total == 0) return absl::UnavailableError("NVML reports no memory at all");
  char name[NVML_DEVICE_NAME_V2_BUFFER_SIZE] = {};
  const bool named = GRADSUM_CALL(kNvml, nvmlDeviceGetName, device, name, sizeof(name)).ok();
  return GpuUsage{.name = named ? name : "",
                  .total_bytes = memory.total,
                  .free_bytes = memory.free,
                  .used_bytes = memory.used,
                  .holders = HoldersOf(device)};
}

}  // namespace gradsum
