#include "server/coordinator/load_balancer.h"

#include <algorithm>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "common/protocol/shares.h"
#include "tests/support/protos.h"

namespace gradsum {
namespace {

using testing::ElementsAre;

TEST(Apportion, EqualSpeedsGiveTensorSplitsSizes) {
  EXPECT_THAT(Apportion(11, {3, 3, 3, 3}, {11, 11, 11, 11}), ElementsAre(3, 3, 3, 2));
  EXPECT_THAT(Apportion(2, {1, 1, 9}, {2, 2, 2}), ElementsAre(1, 1, 0));
}

TEST(Apportion, NoOtherSplitOfThreeFinishesSooner) {
  std::mt19937 random(1);
  const auto draw = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int trial = 0; trial < 500; ++trial) {
    const std::vector<double> speeds = {1.0 * draw(50), 1.0 * draw(50), 1.0 * draw(50)};
    const std::vector<int64_t> caps = {draw(20), draw(20), draw(20)};
    const int64_t units = 2 + draw(caps[0] + caps[1] + caps[2] - 2);
    const auto time = [&](int64_t a, int64_t b, int64_t c) {
      const bool allowed = a <= caps[0] && b <= caps[1] && c <= caps[2] && std::min({a, b, c}) > 0;
      return allowed ? std::max({a / speeds[0], b / speeds[1], c / speeds[2]}) : 1e9;
    };
    double best = 1e9;
    for (int a = 1; a <= 20; ++a) {
      for (int b = 1; b <= 20; ++b) best = std::min(best, time(a, b, units - a - b));
    }
    const std::vector<int64_t> counts = Apportion(units, speeds, caps);
    ASSERT_EQ(counts[0] + counts[1] + counts[2], units);
    ASSERT_EQ(time(counts[0], counts[1], counts[2]), best);
  }
}

class LoadBalancerTest : public testing::Test {
 protected:
  // Takes a step on devices that need these seconds a sample. Returns the first one's share.
  int64_t Step(double first_cost, double second_cost) {
    LoadBalancer sharing({&first, &second}, /*one_pass=*/false);
    const std::vector<v1::DeviceShare> shares = sharing.ForStep(batch, batch);
    const int64_t share = SizeOf(shares[0].range());
    if (announced > 0) {
      EXPECT_EQ(share, announced) << "what was prefetched";
    }
    announced = SizeOf(shares[0].next());
    first.NoteTime(share, first_cost * share);
    second.NoteTime(SizeOf(batch) - share, second_cost * (SizeOf(batch) - share));
    sharing.Rebalance(batch);
    return share;
  }

  const v1::Range batch = test::Proto<v1::Range>("end: 900");
  DeviceStats first;
  DeviceStats second;
  int64_t announced = 0;
};

TEST_F(LoadBalancerTest, ADeviceAtHalfSpeedGetsAThirdUntilItRecovers) {
  for (int i = 0; i < 10; ++i) Step(0.002, 0.001);
  EXPECT_EQ(Step(0.002, 0.001), 300);
  for (int i = 0; i < 15; ++i) Step(0.001, 0.001);
  EXPECT_EQ(Step(0.001, 0.001), 450);
}

TEST_F(LoadBalancerTest, NoiseAndTheOddStallMoveNothing) {
  for (int i = 0; i < 50; ++i) EXPECT_EQ(Step(i % 5 == 0 ? 0.1 : 0.00105, 0.001), 450);
}

TEST_F(LoadBalancerTest, InOnePassItFindsTheOnlySplitThatFits) {
  const LoadBalancer sharing({&first, &second}, /*one_pass=*/true);
  for (int attempt = 0; attempt < 25; ++attempt) {
    ASSERT_GE(sharing.Capacity(), 900);
    const int64_t share = SizeOf(sharing.ForStep(batch, batch)[0].range());
    if (share == 200) return;
    if (share > 200) first.NoteOutOfMemory(share, /*evaluating=*/false);
    if (share < 200) second.NoteOutOfMemory(900 - share, /*evaluating=*/false);
  }
  FAIL() << "too many attempts";
}

}  // namespace
}  // namespace gradsum
