#include "worker/devices/device_choice.h"

#include <dlfcn.h>

#include "tests/support/status_matchers.h"
#include "worker/devices/gpu_runtime.h"

namespace gradsum {
namespace {

using testing::ElementsAre;

template <int kCount>
absl::StatusOr<int> Sees() {
  if (kCount == 0) return absl::NotFoundError("no driver");
  return kCount;
}

auto IsRefused(const char* text) {
  return test::FailsWith(absl::StatusCode::kInvalidArgument, text);
}

TEST(ChooseDevices, TakesGpusAsTyped) {
  EXPECT_THAT(*ChooseDevices("2,0", {}, Sees<3>), ElementsAre(2, 0));
  EXPECT_THAT(*ChooseDevices("0 1", {}, Sees<3>), ElementsAre(0, 1));
  EXPECT_THAT(*ChooseDevices("0, 1,", {}, Sees<3>), ElementsAre(0, 1));
  EXPECT_THAT(*ChooseDevices("all", {}, Sees<3>), ElementsAre(0, 1, 2));
}

TEST(ChooseDevices, DefaultsToEveryGpuElseTheCpu) {
  EXPECT_THAT(*ChooseDevices({}, {}, Sees<2>), ElementsAre(0, 1));
  EXPECT_THAT(*ChooseDevices({}, {}, Sees<0>), ElementsAre(kCpu));
  EXPECT_THAT(*ChooseDevices({}, 2, Sees<2>), ElementsAre(kCpu, kCpu));
}

TEST(ChooseDevices, RefusesGpusThatCannotBeUsed) {
  EXPECT_THAT(ChooseDevices("1", {}, Sees<1>), IsRefused("CUDA_VISIBLE_DEVICES"));
  EXPECT_THAT(ChooseDevices("0,0", {}, Sees<2>), IsRefused("twice"));
  EXPECT_THAT(ChooseDevices("cuda:0", {}, Sees<2>), IsRefused("no GPU number"));
  EXPECT_THAT(ChooseDevices("", {}, Sees<2>), IsRefused("no GPU is named"));
  EXPECT_THAT(ChooseDevices("all", {}, Sees<0>), IsRefused("no driver"));
}

// This much of the GPU backend runs anywhere: it is found, and every symbol in it resolves.
TEST(CudaLibrary, LoadsWithOrWithoutADriver) {
#ifndef HAS_CUDA_LIBRARY
  GTEST_SKIP() << "this build has no GPU backend";
#endif
  void* library = dlopen(kGpuLibrary, RTLD_NOW);
  ASSERT_NE(library, nullptr) << dlerror();
  const auto* runtime = static_cast<const GpuRuntime*>(dlsym(library, kGpuRuntimeSymbol));
  ASSERT_NE(runtime, nullptr);
  EXPECT_EQ(runtime->visible_gpus().value_or(0), CountVisibleGpus().value_or(0));
}

}  // namespace
}  // namespace gradsum
