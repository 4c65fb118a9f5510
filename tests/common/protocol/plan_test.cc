#include "common/protocol/plan.h"

#include <random>

#include <gtest/gtest.h>

namespace gradsum {
namespace {

TEST(PlanTest, UsesEachSampleOnceAnEpochHoweverOftenTheBatchSizeChanges) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 draw(seed);
    const auto size = static_cast<int64_t>(1 + draw() % 30);
    v1::Checkpoint saved;
    saved.mutable_model()->mutable_train()->set_size(size);
    v1::Job job;
    job.set_epochs(3);
    job.set_batch_size(static_cast<int64_t>(1 + draw() % 12));
    Plan plan = Plan::Create(job, size).value();
    int64_t used = 0;
    for (int64_t step = 0; step < plan.total_steps(); ++step) {
      const v1::Range batch = plan.Batch(step);
      ASSERT_EQ(batch.epoch() * size + batch.begin(), used);
      ASSERT_EQ(batch.end(), std::min(batch.begin() + job.batch_size(), size));
      used += batch.end() - batch.begin();
      if (draw() % 4 == 0) {
        *saved.mutable_job() = job;
        saved.mutable_position()->set_steps(step + 1);
        *saved.mutable_position()->mutable_origin() = plan.origin();
        job.set_batch_size(static_cast<int64_t>(1 + draw() % 12));
        plan = Plan::Resume(job, size, saved).value();
      }
      ASSERT_EQ(plan.EpochOfLast(step + 1), batch.epoch() + 1);
      ASSERT_EQ(plan.EvaluatesAfter(step + 1), batch.end() == size);
    }
    EXPECT_EQ(used, 3 * size);
  }
}

}  // namespace
}  // namespace gradsum
