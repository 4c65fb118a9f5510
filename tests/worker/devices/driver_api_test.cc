#include "worker/devices/driver_api.h"

#include <cstddef>
#include <string>
#include <type_traits>

#include <gtest/gtest.h>

#if __has_include(<cuda.h>)
#include <cuda.h>
#endif
#if __has_include(<nvml.h>)
// Otherwise the header hides the older versions of its functions.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#endif

namespace gradsum::driver {
namespace {

// What a caller must get right about a parameter: its size, and that of what it points to.
template <typename T>
std::string Shape() {
  using Target = std::remove_pointer_t<T>;
  if constexpr (!std::is_pointer_v<T>) {
    return std::to_string(sizeof(T));
  } else if constexpr (requires { sizeof(Target); }) {
    return Shape<Target>() + "*";
  } else {
    return "handle";
  }
}

template <typename... Ours, typename Result, typename... Theirs>
void ExpectSame(const Function<Ours...>& ours, const char* name,
                std::type_identity<Result(Theirs...)> /*theirs*/) {
  EXPECT_STREQ(ours.name, name);
  EXPECT_EQ(sizeof(Result), sizeof(int)) << name;
  EXPECT_EQ((std::string() + ... + (Shape<Ours>() + " ")),
            (std::string() + ... + (Shape<Theirs>() + " ")))
      << name;
}

// Goes through a second macro so that a name which the header redefines is expanded.
#define EXPECT_EXPORTED(ours, theirs) \
  ExpectSame(ours, #theirs, std::type_identity<decltype(theirs)>())
#define EXPECT_DECLARED(ours, theirs) EXPECT_EXPORTED(ours, theirs)

TEST(DriverApi, AgreesWithCudaHeader) {
#ifdef CUDA_VERSION
  EXPECT_EQ(kSuccess, CUDA_SUCCESS);
  EXPECT_DECLARED(kCudaInit, cuInit);
  EXPECT_DECLARED(kCudaGetDevice, cuDeviceGet);
#if CUDA_VERSION >= 13000
  EXPECT_DECLARED(kCudaGetUuid, cuDeviceGetUuid);
#else
  EXPECT_DECLARED(kCudaGetUuid, cuDeviceGetUuid_v2);
#endif
#else
  GTEST_SKIP() << "this build found no CUDA toolkit";
#endif
}

TEST(DriverApi, AgreesWithNvmlHeader) {
#ifdef NVML_API_VERSION
  EXPECT_EQ(kSuccess, NVML_SUCCESS);
  EXPECT_EQ(kNvmlInsufficientSize, NVML_ERROR_INSUFFICIENT_SIZE);
  EXPECT_EQ(kNvmlNameBytes, NVML_DEVICE_NAME_V2_BUFFER_SIZE);
  EXPECT_EQ(kNvmlNotAvailable, static_cast<uint64_t>(NVML_VALUE_NOT_AVAILABLE));
  EXPECT_EQ(NvmlMemory().version, nvmlMemory_v2);
  EXPECT_EQ(offsetof(NvmlMemory, total), offsetof(nvmlMemory_v2_t, total));
  EXPECT_EQ(offsetof(NvmlMemory, free), offsetof(nvmlMemory_v2_t, free));
  EXPECT_EQ(offsetof(NvmlMemory, used), offsetof(nvmlMemory_v2_t, used));
  EXPECT_EQ(offsetof(NvmlProcess, pid), offsetof(nvmlProcessInfo_v2_t, pid));
  EXPECT_EQ(offsetof(NvmlProcess, bytes), offsetof(nvmlProcessInfo_v2_t, usedGpuMemory));
  EXPECT_DECLARED(kNvmlInit, nvmlInit_v2);
  EXPECT_DECLARED(kNvmlShutdown, nvmlShutdown);
  EXPECT_DECLARED(kNvmlGetDevice, nvmlDeviceGetHandleByUUID);
  EXPECT_DECLARED(kNvmlGetName, nvmlDeviceGetName);
  EXPECT_DECLARED(kNvmlGetMemory, nvmlDeviceGetMemoryInfo_v2);
  EXPECT_DECLARED(kNvmlGetProcesses[0], nvmlDeviceGetComputeRunningProcesses_v2);
  EXPECT_DECLARED(kNvmlGetProcesses[1], nvmlDeviceGetGraphicsRunningProcesses_v2);
  EXPECT_DECLARED(kNvmlGetProcesses[2], nvmlDeviceGetMPSComputeRunningProcesses_v2);
#else
  GTEST_SKIP() << "this build found no CUDA toolkit with nvml.h";
#endif
}

}  // namespace
}  // namespace gradsum::driver
