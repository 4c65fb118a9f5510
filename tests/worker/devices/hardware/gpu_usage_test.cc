#include "worker/devices/gpu_usage.h"

#include <cstddef>
#include <cstdint>

#include "tests/support/status_matchers.h"
#include "worker/devices/driver_library.h"
#include "worker/devices/gpu_memory.h"

namespace gradsum::test {
namespace {

using driver::Function;

constexpr Function<int*> kCountDevices = {"cuDeviceGetCount"};
constexpr Function<int, unsigned*, int*> kGetContextState = {"cuDevicePrimaryCtxGetState"};
constexpr Function<void**, int> kRetainContext = {"cuDevicePrimaryCtxRetain"};
constexpr Function<int> kReleaseContext = {"cuDevicePrimaryCtxRelease_v2"};
constexpr Function<void*> kUseContext = {"cuCtxSetCurrent"};
constexpr Function<uint64_t*, size_t> kAllocate = {"cuMemAlloc_v2"};

class GpuUsageTest : public testing::Test {
 protected:
  void SetUp() override {
    absl::Status found = cuda_.Call(driver::kCudaInit, 0U);
    if (found.ok()) found = cuda_.Call(kCountDevices, &gpus_);
    if (gpus_ == 0) GTEST_SKIP() << "needs a GPU: " << found.message();
  }

  driver::Library cuda_{driver::kCudaLibrary};
  int gpus_ = 0;
};

TEST_F(GpuUsageTest, DescribesEveryGpuWithoutAContext) {
  for (int gpu = 0; gpu < gpus_; ++gpu) {
    const absl::StatusOr<GpuUsage> usage = QueryGpuUsage(gpu);
    ASSERT_THAT(usage, IsOk());
    EXPECT_NE(usage->name, "");
    EXPECT_LE(usage->free_bytes, usage->total_bytes);
    EXPECT_EQ(LeaveOutFullGpus({gpu}).ok(), usage->free_bytes >= 1 << 30);
    unsigned flags = 0;
    int active = -1;
    ASSERT_THAT(cuda_.Call(kGetContextState, gpu, &flags, &active), IsOk());
    EXPECT_EQ(active, 0);
  }
}

TEST_F(GpuUsageTest, SeesAnAllocationOnTheGpuWhereItWasMade) {
  constexpr uint64_t kBytes = 1 << 30;
  const int gpu = gpus_ - 1;
  const GpuUsage before = QueryGpuUsage(gpu).value();
  if (before.free_bytes < 3 * kBytes) GTEST_SKIP() << "needs 3 GiB free on gpu " << gpu;
  void* context = nullptr;
  uint64_t address = 0;
  ASSERT_THAT(cuda_.Call(kRetainContext, &context, gpu), IsOk());
  ASSERT_THAT(cuda_.Call(kUseContext, context), IsOk());
  ASSERT_THAT(cuda_.Call(kAllocate, &address, kBytes), IsOk());

  const GpuUsage after = QueryGpuUsage(gpu).value();
  EXPECT_LE(after.free_bytes + kBytes, before.free_bytes);
  EXPECT_GE(after.used_bytes, before.used_bytes + kBytes);
  // A container may hide even this process.
  if (!after.holders.empty()) {
    EXPECT_GE(after.holders[0].bytes, kBytes);
  }
  EXPECT_THAT(cuda_.Call(kReleaseContext, gpu), IsOk());
}

}  // namespace
}  // namespace gradsum::test
