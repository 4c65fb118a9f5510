#include "common/layout/layout.h"

#include <algorithm>
#include <random>

#include "tests/support/protos.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::FailsWith;
using test::FlatPartition;
using testing::ElementsAre;

TEST(Layout, AChunkListsThePartsOfTheTensorsInIt) {
  const Layout layout = *Layout::Create(FlatPartition({3, 0, 1, 9}, 2, 5));
  EXPECT_THAT(layout.Segments(layout.Chunk(0)),
              ElementsAre(Segment{0, 0, 0, 3}, Segment{2, 0, 3, 1}, Segment{3, 0, 4, 1}));
  EXPECT_THAT(layout.Segments(layout.Chunk(2)), ElementsAre(Segment{3, 6, 0, 3}));
  EXPECT_THAT(layout.Buckets(12), ElementsAre(Extent{0, 10}, Extent{10, 3}));
}

TEST(Layout, EveryElementLiesInExactlyOneChunk) {
  std::mt19937 random(7);
  const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  for (int trial = 0; trial < 300; ++trial) {
    const v1::Partition partition =
        FlatPartition({up_to(2), up_to(40), up_to(1), up_to(9)}, 1 + up_to(3), 1 + up_to(12));
    const Layout layout = *Layout::Create(partition);
    std::vector<int64_t> covered(4);
    std::vector<int64_t> held(layout.shards());
    for (int64_t chunk = 0; chunk < layout.chunks(); ++chunk) {
      ASSERT_EQ(layout.placement().LocalIndex(chunk), held[layout.placement().ShardOf(chunk)]++);
      for (const Segment& segment : layout.Segments(layout.Chunk(chunk))) {
        ASSERT_EQ(segment.offset_in_tensor, covered[segment.tensor]);
        covered[segment.tensor] += segment.size;
      }
    }
    for (int i = 0; i < 4; ++i) ASSERT_EQ(covered[i], partition.schema().parameters(i).shape(0));
    for (int i = 0; i < layout.shards(); ++i) ASSERT_EQ(held[i], layout.ChunksOn(i));
  }
}

TEST(Layout, ATensorOfManyGibibytesHas64BitOffsetsAndSpansAllShards) {
  const int64_t huge = int64_t{5} << 30;
  const Layout layout = *Layout::Create(FlatPartition({huge, 10}, 4, 1 << 16));
  EXPECT_THAT(layout.Segments(layout.Chunk(layout.chunks() - 2)),
              ElementsAre(Segment{0, huge - 65536, 0, 65536}));
  EXPECT_EQ(layout.Tensor(1), (Extent{huge, 10}));
  EXPECT_EQ(layout.ChunksOn(3), 20480);
}

TEST(Layout, RefusesImpossibleSizes) {
  const auto out_of_range = absl::StatusCode::kOutOfRange;
  EXPECT_THAT(Layout::Create(FlatPartition({-1}, 1, 4)), FailsWith(out_of_range, "negative"));
  EXPECT_THAT(Layout::Create(FlatPartition({INT64_MAX, 2}, 1, 4)),
              FailsWith(out_of_range, "large"));
  EXPECT_THAT(Layout::Create(FlatPartition({4}, 0, 4)), FailsWith(out_of_range, "shard count"));
  EXPECT_THAT(Layout::Create(FlatPartition({4}, 1, 0)), FailsWith(out_of_range, "chunk size"));
}

TEST(PartitionEvenly, GivesEachShardNearlyTheSameLoad) {
  const Layout layout =
      *Layout::Create(*PartitionEvenly(FlatPartition({235000}, 1, 1).schema(), 3, 1 << 16));
  std::vector<int64_t> load(3);
  for (int64_t c = 0; c < layout.chunks(); ++c) {
    load[layout.placement().ShardOf(c)] += layout.Chunk(c).size;
  }
  EXPECT_LT(std::ranges::max(load) - std::ranges::min(load), 100);
}

TEST(PartitionEvenly, RefusesAModelWithNothingToTrain) {
  EXPECT_THAT(PartitionEvenly(v1::Schema(), 1, 64),
              FailsWith(absl::StatusCode::kInvalidArgument, "no parameter"));
}

}  // namespace
}  // namespace gradsum
