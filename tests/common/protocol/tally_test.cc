#include "common/protocol/tally.h"

#include "common/protocol/shares.h"
#include "common/protocol/state_changes.h"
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
  EXPECT_DOUBLE_EQ(TermValue(Proto<v1::Term>("total: 6 count: 0 floor: 2 eps: 1"), {}), 2);
  EXPECT_DOUBLE_EQ(TermValue(Proto<v1::Term>("total: 6 count: 3 min_count: 3"), {}), 2);
  EXPECT_EQ(TermValue(Proto<v1::Term>("total: 6 count: 2 min_count: 3"), {}), 0);
  EXPECT_EQ(TermValue(Proto<v1::Term>("total: 6 count: 0"), {}), 0);
}

TEST(Tally, SharesThatDisagreeOnASettingAreAnError) {
  v1::Report sum = Proto<v1::Report>("samples: 1 losses {name: 'a' weight: 1}");
  EXPECT_THAT(AddReport(sum, Proto<v1::Report>("samples: 1 losses {name: 'a' weight: 2}")),
              test::FailsWith(absl::StatusCode::kInvalidArgument, "loss \"a\""));
}

TEST(Tally, AMeanLossInAScalarDividesByTheWholeBatchsDivisor) {
  // 1 + 0.5 v on one sample with v = 10 over 1 element, and on three with v = 2 over 9.
  const v1::Report sum = Added({R"(samples: 1 divisors {key: "v" value: 1}
      losses {name: "a" weight: 1 total: 1 count: 1 parts {key: "v" value: 5}})",
                                R"(samples: 3 divisors {key: "v" value: 9}
      losses {name: "a" weight: 1 total: 3 count: 3 parts {key: "v" value: 9}})"});
  EXPECT_DOUBLE_EQ(TotalLoss(sum), 1 + 0.5 * 2.8);
}

TEST(Tally, SamplesThatCannotBeStackedAreNamed) {
  v1::Report sum = Added({"samples: 1 outline {sample: 40 fields {key: 'x' value: 'of 3'}}"});
  const auto other =
      Proto<v1::Report>("samples: 1 outline {sample: 41 fields {key: 'x' value: 'of 2'}}");
  EXPECT_THAT(AddReport(sum, other),
              test::FailsWith(absl::StatusCode::kInvalidArgument, "x is of 2 in sample 41"));
}

absl::Status AgreementOf(std::initializer_list<const char*> shares) {
  return CheckSharesAgree(Added(shares).changes(),
                          Proto<v1::Schema>("untrained {names: 'a'} untrained {names: 'b'}"));
}

TEST(Tally, StateThatSharesDifferOnIsNamed) {
  constexpr const char* kShare =
      "samples: 1 changes {tensor: 0 data: 'x'} changes {tensor: 1 data: 'y'}";
  const auto names_b = test::FailsWith(absl::StatusCode::kInvalidArgument, "changes \"b\" in");
  EXPECT_THAT(AgreementOf({kShare, kShare}), test::IsOk());
  EXPECT_THAT(
      AgreementOf({kShare, "samples: 1 changes {data: 'x'} changes {tensor: 1 data: 'z'}", kShare}),
      names_b);
  EXPECT_THAT(AgreementOf({kShare, "samples: 1 changes {data: 'x'}"}), names_b);
  EXPECT_THAT(AgreementOf({"samples: 1 changes {data: 'x'}", kShare}), names_b);
  EXPECT_THAT(AgreementOf({"samples: 1", "samples: 1 changes {attribute: 'n' may_differ: true}"}),
              test::IsOk());
}

TEST(Tally, SharesAgreeOnStateThatDiffersOnlyByRounding) {
  // 1, the next float, and 1.0078125.
  constexpr const char* kOne = R"(samples: 1 changes {dtype: DTYPE_F32 data: "\0\0\x80\x3f"})";
  EXPECT_THAT(AgreementOf({kOne, R"(samples: 1 changes {dtype: DTYPE_F32 data: "\1\0\x80\x3f"})"}),
              test::IsOk());
  EXPECT_FALSE(
      AgreementOf({kOne, R"(samples: 1 changes {dtype: DTYPE_F32 data: "\0\0\x81\x3f"})"}).ok());
}

TEST(Tally, GroupsStatisticsAddUpAndTheirCounterAdvancesOnce) {
  const v1::Report sum = Added({"samples: 1 changes {tensor: 0 weighted_change: [1, 2]}",
                                "samples: 1 changes {tensor: 0 weighted_change: [3, 5]} changes "
                                "{tensor: 1 data: 'n' counts_batches: true}"});
  EXPECT_THAT(sum.changes(0).weighted_change(), ElementsAre(4, 7));
  EXPECT_EQ(sum.changes(1).data(), "n");
  EXPECT_FALSE(sum.changes(0).differs() || sum.changes(1).differs());
}

TEST(ShareOf, CutsBatchesAsADataLoaderDoes) {
  const v1::Range set = InBatches(Proto<v1::Range>("end: 17"), 5);
  const v1::Range second = ShareOf(set, 2, 1);
  EXPECT_EQ(second.begin(), 10);
  EXPECT_EQ(ShareOf(second, 2, 0).end(), 15);
  EXPECT_EQ(ShareOf(second, 2, 1).end(), 17);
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
