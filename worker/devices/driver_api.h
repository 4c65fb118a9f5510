#pragma once

#include <cstdint>

// The few parts of nvml.h and cuda.h that are needed to describe a GPU, declared here so that the
// build needs no toolkit. driver_api_test.cc compares them with NVIDIA's headers.

namespace gradsum::driver {

// A function's exported name, with its type. Each returns a code, such as kSuccess.
template <typename... Parameters>
struct Function {
  const char* name;
};

inline constexpr int kSuccess = 0;

inline constexpr char kCudaLibrary[] = "libcuda.so.1";

struct CudaUuid {
  unsigned char bytes[16];
};

inline constexpr Function<unsigned> kCudaInit = {"cuInit"};
inline constexpr Function<int*, int> kCudaGetDevice = {"cuDeviceGet"};
// Unlike the first version, it gives a MIG instance its own UUID.
inline constexpr Function<CudaUuid*, int> kCudaGetUuid = {"cuDeviceGetUuid_v2"};

inline constexpr char kNvmlLibrary[] = "libnvidia-ml.so.1";
inline constexpr int kNvmlInsufficientSize = 7;
inline constexpr unsigned kNvmlNameBytes = 96;
inline constexpr uint64_t kNvmlNotAvailable = UINT64_MAX;

struct NvmlDevice;

struct NvmlMemory {
  unsigned version = sizeof(NvmlMemory) | 2U << 24;
  uint64_t total = 0;
  uint64_t reserved = 0;
  uint64_t free = 0;
  uint64_t used = 0;
};

struct NvmlProcess {
  unsigned pid;
  uint64_t bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};

inline constexpr Function<> kNvmlInit = {"nvmlInit_v2"};
inline constexpr Function<> kNvmlShutdown = {"nvmlShutdown"};
inline constexpr Function<const char*, NvmlDevice**> kNvmlGetDevice = {"nvmlDeviceGetHandleByUUID"};
inline constexpr Function<NvmlDevice*, char*, unsigned> kNvmlGetName = {"nvmlDeviceGetName"};
inline constexpr Function<NvmlDevice*, NvmlMemory*> kNvmlGetMemory = {"nvmlDeviceGetMemoryInfo_v2"};
// Not _v3, whose struct had another size in some R535 drivers.
inline constexpr Function<NvmlDevice*, unsigned*, NvmlProcess*> kNvmlGetProcesses[] = {
    {"nvmlDeviceGetComputeRunningProcesses_v2"},
    {"nvmlDeviceGetGraphicsRunningProcesses_v2"},
    {"nvmlDeviceGetMPSComputeRunningProcesses_v2"}};

}  // namespace gradsum::driver
