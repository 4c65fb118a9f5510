// Orders of calls that a job meets only by chance. The simulator throws if a wait is missing.

#include "worker/devices/gpu_group.h"

#include <algorithm>
#include <vector>

#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

namespace gradsum {
namespace {

using testing::Each;

constexpr Extent kAll = {0, 128};

class GpuGroupTest : public testing::Test {
 protected:
  void Open(Format wire) {
    const GpuRuntime& runtime = *LoadGpuRuntime().value();
    runtime.Open(0);
    device_ = runtime.DeviceOf(0);
    group_ = MakeGpuGroup({.size = kAll.size, .wire = wire, .buckets = {kAll}}, runtime, device_,
                          NewMemoryFile().value(), nullptr);
  }

  void Contribute(float value) {
    group_->BeginGradient(/*stays=*/false).fill_(value);
    group_->Contribute(0, DeviceGroup::Payload::kGradient);
  }

  void Stage(float value) {
    std::ranges::copy(BytesOf(std::vector<float>(kAll.size, value)),
                      group_->Incoming(kAll, Format::kFloat32).begin());
    group_->Stage(0, 1, Format::kFloat32, /*is_idle=*/false);
  }

  c10::Device device_ = c10::kCPU;
  std::shared_ptr<DeviceGroup> group_;
};

TEST_F(GpuGroupTest, AGradientThatWasNeverPushedIsReplaced) {
  Open(Format::kFloat32);
  Contribute(1);
  Contribute(2);
  const auto* sent =
      reinterpret_cast<const float*>(group_->Outgoing(0, kAll, Format::kFloat32).data());
  EXPECT_THAT(std::vector(sent, sent + kAll.size), Each(2));
}

TEST_F(GpuGroupTest, NewWeightsWaitUntilTheOldAreLoaded) {
  Open(Format::kFloat32);
  Stage(1);
  at::Tensor loaded;
  group_->LoadWeights([&](const at::Tensor& weights) { loaded = weights.clone(); });
  // The host's copy may change only once it has been read, so the same values arrive again.
  group_->Stage(0, 1, Format::kFloat32, /*is_idle=*/false);
  EXPECT_TRUE(loaded.cpu().equal(at::ones({kAll.size})));
}

TEST_F(GpuGroupTest, TheResidualIsClearedAfterADroppedGradientHasUsedIt) {
  Open(Format::kInt8);
  Contribute(1);
  EXPECT_NO_THROW(group_->Adopt(/*as_update=*/false));
}

TEST_F(GpuGroupTest, ItsMemoryOutlastsTheCopiesUnderWay) {
  Open(Format::kFloat32);
  Contribute(1);
  group_.reset();
  EXPECT_EQ(at::ones({2}, device_).sum().item<float>(), 2);
}

}  // namespace
}  // namespace gradsum
