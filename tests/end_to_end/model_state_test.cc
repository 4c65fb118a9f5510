#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/reference/reference.h"

namespace gradsum::test {
namespace {

void ExpectAStopThatNamesTheBuffer(const Layout& layout) {
  Testbed bed;
  Process& train = bed.StartTrain({.args = {.remember_first_index = 1}}, layout);
  EXPECT_EQ(train.Wait(), 2);
  // Every share changes forward_count too, but in the same way.
  EXPECT_THAT(train.Stderr(), testing::HasSubstr("changes \"first_index\" in a way"));
}

TEST(BufferTest, DevicesThatDisagreeStopTheRun) { ExpectAStopThatNamesTheBuffer({.devices = 2}); }

TEST(LongBufferTest, WorkersThatDisagreeStopTheRun) {
  ExpectAStopThatNamesTheBuffer({.workers = 2});
}

TEST(LongBufferTest, OneDeviceKeepsWhatDependsOnItsSamples) {
  const Job job = {.args = {.remember_first_index = 1}};
  Testbed bed;
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {}), TrainOnOneDevice(job)));
}

TEST(LongBufferTest, ReachesDevicesThatSatOutTheStep) {
  // Each epoch ends with a batch of one.
  const Job job = {.args = {.samples = 17}, .epochs = 3};
  Testbed bed;
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {.workers = 2, .devices = 2}), TrainOnOneDevice(job)));
}

TEST(ReentrantBackwardTest, SharedLayerGetsTheGradientOfBothUses) {
  const Job job = {.args = {.reentrant_after = 0}};
  Testbed bed;
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {.workers = 2}), TrainOnOneDevice(job)));
}

TEST(LongReentrantBackwardTest, MayBeginAtALaterStep) {
  const Job job = {.args = {.reentrant_after = 3}};
  Testbed bed;
  EXPECT_TRUE(EqualToRounding(bed.Train(job, {.workers = 2, .devices = 2, .shards = 2}),
                              TrainOnOneDevice(job)));
}

}  // namespace
}  // namespace gradsum::test
