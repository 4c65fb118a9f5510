#include "common/protocol/exchange_table.h"

#include "tests/support/protos.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::IsOk;
using test::Proto;

v1::Wait At(int exchanges, const char* label, int size = 3) {
  return Proto<v1::Wait>("kind: KIND_FOR_WORKERS exchanges: ", exchanges, " label: '", label,
                         "' size: ", size);
}

v1::Counts CountsAfter(int exchanges) {
  return Proto<v1::Counts>("blocks: true exchanges: ", exchanges);
}

auto Names(const char* place) { return test::FailsWith(absl::StatusCode::kInvalidArgument, place); }

TEST(ExchangeTable, SharesAtDifferentExchangesOfOneNumberHaveGoneDifferentWays) {
  for (const v1::Wait& other : {At(2, "right"), At(2, "left", /*size=*/5)}) {
    ExchangeTable table(3);
    EXPECT_THAT(table.Note(0, At(2, "left")), IsOk());
    EXPECT_THAT(table.Note(1, At(2, "left")), IsOk());
    EXPECT_THAT(table.Note(2, other), Names("left"));
  }
}

TEST(ExchangeTable, AShareThatHasStoppedWillNotComeToALaterExchange) {
  ExchangeTable ended(2);
  EXPECT_THAT(ended.Finish(0, /*exchanges=*/2), IsOk());
  EXPECT_THAT(ended.Note(1, At(2, "extra")), Names("the end of the step"));

  ExchangeTable counting(2);
  EXPECT_THAT(counting.Note(1, At(2, "extra")), IsOk());
  EXPECT_THAT(counting.Add(0, CountsAfter(2)), Names("the end of forward"));
}

TEST(ExchangeTable, AWaitWhoseEndIsHeardOfLateIsNoDeadlock) {
  ExchangeTable table(2);
  EXPECT_THAT(table.Note(1, At(2, "third")), IsOk());
  EXPECT_THAT(table.Note(0, At(3, "fourth")), IsOk());
  EXPECT_THAT(table.Add(0, CountsAfter(4)), IsOk());
  EXPECT_THAT(table.Add(1, CountsAfter(4)), IsOk());
  EXPECT_THAT(table.Finish(0, /*exchanges=*/9), IsOk());
}

TEST(ExchangeTable, CountsThatAreSentBeforeForwardHoldNoExchangeUp) {
  ExchangeTable table(2);
  EXPECT_THAT(table.Add(0, v1::Counts()), IsOk());
  EXPECT_THAT(table.Note(1, At(0, "first")), IsOk());
}

}  // namespace
}  // namespace gradsum
