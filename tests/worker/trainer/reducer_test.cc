#include "worker/trainer/reducer.h"

#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include "tests/support/protos.h"
#include "worker/model/terms.h"

namespace gradsum {
namespace {

using testing::ElementsAre;

at::Tensor Parameter() { return at::ones({2}).requires_grad_(); }

std::function<void()> From(const at::Tensor& loss) {
  return [loss] { loss.backward(); };
}

std::vector<float> GradientIn(DeviceGroup& group) {
  const auto* first = reinterpret_cast<const float*>(group.Outgoing(0, {0, 6}, {}).data());
  return {first, first + 6};
}

// Three parameters with a bucket each.
class ReducerTest : public testing::Test {
 protected:
  std::vector<float> Gradient() const { return GradientIn(*group); }

  const std::vector<at::Tensor> p = {Parameter(), Parameter(), Parameter()};
  const Layout layout = *Layout::Create(test::FlatPartition({2, 2, 2}, 1, 2));
  const std::shared_ptr<DeviceGroup> group = MakePlainGroup(StagingArrays({.size = 6}, c10::kCPU));
  Reducer flat{p, layout, layout.Buckets(2), group};
};

TEST_F(ReducerTest, HandsOverABucketWhileBackwardGoesOn) {
  const at::Tensor loss = p[2].mul(3).mul(p[1]).mul(p[0]).sum();
  std::vector<bool> last_layer_done;
  bool reached = false;
  p[2].register_hook([&](const at::Tensor&) { reached = true; });
  EXPECT_TRUE(flat.Backward(From(loss), [&](const auto&) { last_layer_done.push_back(reached); }));
  EXPECT_THAT(last_layer_done, ElementsAre(false, false, true));
  EXPECT_THAT(Gradient(), testing::Each(3));
}

TEST_F(ReducerTest, TellsAZeroGradientFromNone) {
  flat.Backward(From(p[1].sum()), [](const auto&) {});
  std::string used;
  flat.Backward(From(p[0].mul(0).add(p[2]).sum()),
                [&](const auto& bucket) { used += bucket.used(); });
  EXPECT_THAT(used, ElementsAre(1, 0, 1));
  EXPECT_THAT(Gradient(), ElementsAre(0, 0, 0, 0, 1, 1));
}

TEST_F(ReducerTest, ATermWithNoDivisorGivesZerosEvenWhereItsDerivativeIsInfinite) {
  const StepResult output = {.losses = {{"masked", {.total = p[1].mul(0).square().sum().sqrt()}}}};
  std::string used;
  flat.Backward(From(ShareOfLoss(output, {})), [&](const auto& bucket) { used += bucket.used(); });
  EXPECT_THAT(used, ElementsAre(0, 1, 0));
  EXPECT_THAT(Gradient(), testing::Each(0));
}

TEST(Reducer, KeepsAParametersStridesAndTypeOutOfTheFlatArray) {
  const at::Tensor transposed = at::ones({3, 2}, at::kDouble).t().requires_grad_();
  const Layout layout = *Layout::Create(test::FlatPartition({6}, 1, 6));
  const std::shared_ptr<DeviceGroup> group = MakePlainGroup(StagingArrays({.size = 6}, c10::kCPU));
  Reducer flat({transposed}, layout, layout.Buckets(6), group);
  std::ranges::copy(BytesOf({0, 1, 2, 3, 4, 5}), group->Incoming({0, 6}, {}).begin());
  flat.LoadWeights();
  EXPECT_TRUE(transposed.equal(at::arange(6, at::kDouble).view({2, 3})));
  EXPECT_FALSE(transposed.is_contiguous());
  flat.Backward(From(transposed.square().sum()), [](const auto&) {});
  EXPECT_THAT(GradientIn(*group), ElementsAre(0, 2, 4, 6, 8, 10));
}

}  // namespace
}  // namespace gradsum
