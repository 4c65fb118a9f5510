#include "common/config/sample_order.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include <gmock/gmock.h>

namespace gradsum {
namespace {

using ::testing::ElementsAre;

v1::Job Shuffled(uint64_t seed) {
  v1::Job job;
  job.set_shuffle(true);
  job.set_seed(seed);
  return job;
}

std::vector<int64_t> Order(uint64_t seed, int64_t size, int64_t epoch) {
  const v1::Job job = Shuffled(seed);
  std::vector<int64_t> order(size);
  for (int64_t i = 0; i < size; ++i) order[i] = SampleAt(job, size, epoch, i);
  return order;
}

// Pearson's statistic for equally likely cells, in standard deviations from its mean.
template <typename Cell>
double Unevenness(const std::map<Cell, int>& counts, int draws) {
  const double cells = counts.size();
  double statistic = 0;
  for (const auto& [cell, count] : counts) statistic += std::pow(count - draws / cells, 2);
  return (statistic / (draws / cells) - (cells - 1)) / std::sqrt(2 * (cells - 1));
}

TEST(SampleOrderTest, KeepsDatasetOrderWithoutShuffle) {
  for (int64_t i = 0; i < 10; ++i) EXPECT_EQ(SampleAt(v1::Job(), 10, 3, i), i);
}

TEST(SampleOrderTest, VisitsEverySampleOnce) {
  std::vector<int64_t> sizes(300);
  std::iota(sizes.begin(), sizes.end(), 1);
  sizes.insert(sizes.end(), {1023, 1024, 1025, 4096, 4097, 60000, 65537});
  for (const int64_t size : sizes) {
    std::vector<int64_t> order = Order(size, size, 2);
    std::ranges::sort(order);
    std::vector<int64_t> every(size);
    std::iota(every.begin(), every.end(), 0);
    ASSERT_EQ(order, every) << "size " << size;
  }
}

TEST(SampleOrderTest, EveryOrderOfATinyDatasetIsEquallyLikely) {
  constexpr int kEpochs = 24000;
  for (const auto& [size, orders] : {std::pair{2, 2}, {3, 6}, {4, 24}, {5, 120}}) {
    std::map<std::vector<int64_t>, int> counts;
    for (int epoch = 0; epoch < kEpochs; ++epoch) ++counts[Order(0, size, epoch)];
    EXPECT_EQ(std::ssize(counts), orders);
    EXPECT_LT(Unevenness(counts, kEpochs), 5) << "size " << size;
  }
}

TEST(SampleOrderTest, ASampleSaysNothingAboutTheNextOneOrItsPosition) {
  const std::vector<int64_t> order = Order(0, 60000, 0);
  std::map<std::pair<int64_t, int64_t>, int> by_neighbour;
  std::map<std::pair<int64_t, int64_t>, int> by_position;
  for (int i = 1; i < 60000; ++i) {
    ++by_neighbour[{order[i - 1] % 20, order[i] % 20}];
    ++by_position[{i / 3000, order[i] / 3000}];
  }
  EXPECT_LT(Unevenness(by_neighbour, 59999), 5);
  EXPECT_LT(Unevenness(by_position, 59999), 5);
}

TEST(SampleOrderTest, DependsOnSeedAndEpochSeparately) {
  EXPECT_NE(Order(0, 100, 0), Order(0, 100, 1));
  EXPECT_NE(Order(0, 100, 0), Order(1, 100, 0));
  EXPECT_NE(Order(0, 100, 1), Order(1, 100, 0));
}

// A change here changes every user's results, and the order after a resume.
TEST(SampleOrderTest, IsTheSameInEveryRelease) {
  EXPECT_THAT(Order(0, 8, 0), ElementsAre(4, 2, 1, 3, 7, 6, 0, 5));
  EXPECT_EQ(SampleAt(Shuffled(7), 60000, 3, 12345), 57294);
  EXPECT_EQ(SampleAt(Shuffled(7), INT64_MAX, 0, 1), 2976967859834395823);
}

}  // namespace
}  // namespace gradsum
