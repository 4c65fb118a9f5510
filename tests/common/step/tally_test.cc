#include "common/step/tally.h"

#include "common/step/shares.h"
#include "tests/support/protos.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::Proto;
using testing::ElementsAre;

v1::Report Added(std::initializer_list<const char*> shares) {
  v1::Report sum;
  for (const char* share : shares) {
    EXPECT_THAT(AddReport(sum, Proto<v1::Report>(share)), test::IsOk());
  }
  return sum;
}

TEST(Tally, AMeanDividesByTheWholeBatchsCount) {
  EXPECT_DOUBLE_EQ(TotalLoss(Added({"samples: 1 losses {name: 'a' weight: 1 total: 10 count: 1}",
                                    "samples: 9 losses {name: 'a' weight: 1 total: 18 count: 9}"})),
                   2.8);
}

TEST(Tally, ATermThatAShareLeavesOutGetsNothingFromIt) {
  const v1::Report sum = Added({"samples: 2 losses {name: 'a' weight: 1 total: 4 count: 2}", "",
                                "samples: 3 losses {name: 'b' weight: 0.5 total: 6 count: 1}"
                                "           losses {name: 'c' weight: 2 total: 7 is_sum: true}"});
  EXPECT_EQ(sum.samples(), 5);
  EXPECT_DOUBLE_EQ(TotalLoss(sum), 2 + 3 + 14);
}

TEST(Tally, FloorEpsAndMinCountApplyToTheSum) {
  EXPECT_DOUBLE_EQ(TermValue(Proto<v1::Term>("total: 6 count: 0 floor: 2 eps: 1")), 2);
  EXPECT_DOUBLE_EQ(TermValue(Proto<v1::Term>("total: 6 count: 3 min_count: 3")), 2);
  EXPECT_EQ(TermValue(Proto<v1::Term>("total: 6 count: 2 min_count: 3")), 0);
  EXPECT_EQ(TermValue(Proto<v1::Term>("total: 6 count: 0")), 0);
}

TEST(Tally, SharesThatDisagreeOnASettingAreAnError) {
  v1::Report sum = Proto<v1::Report>("samples: 1 losses {name: 'a' weight: 1}");
  EXPECT_THAT(AddReport(sum, Proto<v1::Report>("samples: 1 losses {name: 'a' weight: 2}")),
              test::FailsWith(absl::StatusCode::kInvalidArgument, "loss \"a\""));
}

TEST(Tally, ABufferKeepsTheFirstSharesValueAndADifferenceIsNoted) {
  const v1::Report sum = Added(
      {"samples: 1 buffers {tensor: 0 data: 'x'} buffers {tensor: 1 data: 'y'} buffers {tensor: 2}",
       "samples: 1 buffers {tensor: 0 data: 'x'} buffers {tensor: 1 data: 'z'} buffers {tensor: "
       "3}"});
  EXPECT_EQ(sum.buffers(1).data(), "y");
  EXPECT_THAT(sum.divergent_buffers(), ElementsAre(1, 2, 3));
}

TEST(Tally, GroupsStatisticsAddUpAndTheirCounterAdvancesOnce) {
  const v1::Report sum = Added({"samples: 1 buffers {tensor: 0 weighted_change: [1, 2]}",
                                "samples: 1 buffers {tensor: 0 weighted_change: [3, 5]} buffers "
                                "{tensor: 1 data: 'n' counts_batches: true}"});
  EXPECT_THAT(sum.buffers(0).weighted_change(), ElementsAre(4, 7));
  EXPECT_EQ(sum.buffers(1).data(), "n");
  EXPECT_TRUE(sum.divergent_buffers().empty());
}

TEST(ShareOf, KeepsGroupsWholeOnAnyNumberOfDevices) {
  const v1::Range batch = InGroups(Proto<v1::Range>("end: 17"), 4);
  for (int devices = 1; devices <= 7; ++devices) {
    std::vector<int64_t> ends;
    for (int device = 0; device < devices; ++device) {
      const v1::Range share = ShareOf(batch, devices, device);
      for (int i = 0; i < share.groups(); ++i) {
        ends.push_back(ShareOf(share, share.groups(), i).end());
      }
    }
    EXPECT_THAT(ends, ElementsAre(4, 8, 11, 14, 17)) << devices;
  }
}

TEST(ShareOf, CutsAsTensorSplitDoes) {
  const auto batch = Proto<v1::Range>("begin: 100 end: 111");
  const std::vector<int64_t> ends = {103, 105, 107, 109, 111};
  for (int device = 0; device < 5; ++device) {
    EXPECT_EQ(ShareOf(batch, 5, device).end(), ends[device]);
  }
  EXPECT_EQ(SizeOf(ShareOf(Proto<v1::Range>("end: 2"), 3, 2)), 0);
}

}  // namespace
}  // namespace gradsum
