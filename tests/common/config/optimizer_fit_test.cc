#include "common/config/optimizer_fit.h"

#include <gmock/gmock.h>

#include "tests/support/protos.h"
#include "tests/support/status_matchers.h"

namespace gradsum::test {
namespace {

constexpr absl::StatusCode kRefused = absl::StatusCode::kInvalidArgument;
constexpr char kSparseAdam[] = "optimizer {algorithm: ALGORITHM_SPARSE_ADAM}";
constexpr char kForTables[] =
    "optimizer {algorithm: ALGORITHM_SPARSE_ADAM} optimizer_is_for_tables: true";
constexpr char kTable[] = "tables {tensor {names: 'items'}}";
constexpr char kFrozenTable[] = "tables {tensor {names: 'items'} frozen: true}";

// The model has one dense parameter besides.
absl::Status Check(const char* job, const char* tables) {
  return CheckOptimizerFits(Proto<v1::Job>(job),
                            Proto<v1::Schema>("parameters {names: 'w'} ", tables));
}

TEST(OptimizerFitTest, ATableOptimizerNeedNotFitDenseParameters) {
  EXPECT_THAT(Check(kForTables, kTable), IsOk());
  EXPECT_THAT(Check(kSparseAdam, kTable), FailsWith(kRefused, "has dense gradients"));
}

TEST(OptimizerFitTest, ATrainedTableNeedsAnOptimizerInTheJob) {
  EXPECT_THAT(Check("", kTable), FailsWith(kRefused, "set table_optimizer"));
  EXPECT_THAT(Check("", kFrozenTable), IsOk());
}

TEST(OptimizerFitTest, ATableOptimizerNeedsATrainedTable) {
  for (const char* tables : {"", kFrozenTable}) {
    EXPECT_THAT(Check(kForTables, tables), FailsWith(kRefused, "table_optimizer is set"));
  }
}

}  // namespace
}  // namespace gradsum::test
