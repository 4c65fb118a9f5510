
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/reference/reference.h"

namespace gradsum::test {
namespace {

using testing::ElementsAre;
using testing::IsNan;
using testing::Not;

TEST(NonFiniteTest, NanLossSkipsTheStepButNotTheDataOrSchedule) {
  const Job job = {.args = {.nan_begin = 13, .nan_end = 14}, .schedule = {{"name", "linear"}}};
  Testbed bed;
  const Results results = bed.Train(job, {.workers = 2, .devices = 2});

  ASSERT_THAT(results.Column("skipped"), ElementsAre(0, 1, 0, 0, 1, 0));
  EXPECT_THAT(results.records[1]["loss"], IsNan());
  EXPECT_THAT(results.weights.at("forward_count").values, ElementsAre(4));
  EXPECT_TRUE(EqualToRounding(results, TrainOnOneDevice(job)));
}

TEST(NonFiniteTest, NanGradientOnOneShardSkipsTheStepOnAll) {
  // Over the network, devices load some of the spoilt weights before the step is judged.
  const Job job = {.args = {.table_size = 3000, .nan_gradient_at = 13}};
  Testbed bed;
  const Results results = bed.Train(job, {.workers = 2, .shards = 2, .shared_memory = false});

  ASSERT_THAT(results.Column("skipped"), ElementsAre(0, 1, 0, 0, 1, 0));
  EXPECT_THAT(results.records[1]["loss"], Not(IsNan()));
  EXPECT_TRUE(EqualToRounding(results, TrainOnOneDevice(job)));
}

// In each of two epochs, the first step is clean and the next `skipped` are not.
Job JobThatSkips(int64_t skipped) {
  return {.args = {.samples = 48, .nan_begin = 2, .nan_end = 2 + 2 * skipped}, .batch_size = 2};
}

TEST(LongNonFiniteTest, JobOutlastsAsManySkippedStepsAsItAllows) {
  Job job = JobThatSkips(19);
  job.more = "max_skipped: 38\n";
  // Clipping puts off the update until the norm is known, which is another path to a skip.
  job.clip_grad_norm = 1;
  Testbed bed;
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {}), TrainOnOneDevice(job)));
}

TEST(NonFiniteTest, TheSixthSkippedStepFailsTheJob) {
  Testbed bed;
  Process& train = bed.StartTrain(JobThatSkips(20), Layout{});

  EXPECT_EQ(train.Wait(), 1);
  EXPECT_THAT(train.Stderr(), testing::HasSubstr("max_skipped"));
  EXPECT_EQ(ReadRecords(bed.out()).size(), 7);
}

}  // namespace
}  // namespace gradsum::test
