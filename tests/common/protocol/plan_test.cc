#include "common/protocol/plan.h"

#include <random>
#include <vector>

#include <gmock/gmock.h>

#include "tests/support/protos.h"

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
    Plan plan = Plan::Create(job, saved.model().train()).value();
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
        plan = Plan::Resume(job, saved.model().train(), saved).value();
      }
      ASSERT_EQ(plan.EpochOfLast(step + 1), batch.epoch() + 1);
      ASSERT_EQ(plan.EvaluatesAfter(step + 1), batch.end() == size);
    }
    EXPECT_EQ(used, 3 * size);
  }
}

TEST(PlanTest, FollowsEpochsOfAnySizeAcrossResumes) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 draw(seed);
    std::vector<int64_t> sizes(3);
    for (int64_t& size : sizes) size = static_cast<int64_t>(1 + draw() % 30);
    v1::Checkpoint saved;
    saved.mutable_model()->mutable_train()->set_is_stream(true);
    v1::Job job = test::Proto<v1::Job>("epochs: 3 batch_size: ", 1 + draw() % 12);
    Plan plan = Plan::Create(job, saved.model().train()).value();
    std::vector<int64_t> used(3);
    for (int64_t step = 0; !plan.EndsAt(step); ++step) {
      const int64_t epoch = plan.Batch(step).epoch();
      // As a device that reads one sample ahead.
      if (plan.Batch(step).end() >= sizes.at(epoch)) {
        const auto facts = test::Proto<v1::EpochFacts>("epoch: ", epoch, " size: ", sizes[epoch]);
        ASSERT_TRUE(plan.Learn(facts).ok());
      }
      ASSERT_EQ(plan.Batch(step).begin(), used[epoch]);
      used[epoch] = plan.Batch(step).end();
      plan.AdvanceTo(step + 1);
      if (draw() % 4 == 0) {
        *saved.mutable_job() = job;
        saved.mutable_position()->set_steps(step + 1);
        *saved.mutable_position()->mutable_origin() = plan.origin();
        job.set_batch_size(static_cast<int64_t>(1 + draw() % 12));
        plan = Plan::Resume(job, saved.model().train(), saved).value();
      }
      ASSERT_EQ(plan.EpochOfLast(step + 1), epoch + 1);
      ASSERT_EQ(plan.EpochsDone(step), epoch);
      ASSERT_EQ(plan.EvaluatesAfter(step + 1), used[epoch] == sizes[epoch]);
    }
    EXPECT_EQ(used, sizes);
  }
}

// 14 steps, 3 to an epoch.
Plan PlanWith(const char* settings) {
  return Plan::Create(test::Proto<v1::Job>("batch_size: 4 steps: 14 ", settings),
                      test::Proto<v1::DatasetSpec>("size: 10"))
      .value();
}

std::vector<int64_t> Evaluations(const char* settings) {
  const Plan plan = PlanWith(settings);
  std::vector<int64_t> found;
  for (int64_t steps = 0; steps <= plan.total_steps(); ++steps) {
    if (plan.EvaluatesAfter(steps)) found.push_back(steps);
  }
  return found;
}

TEST(PlanTest, EvaluatesWhenTheJobSaysAndAlwaysAtTheEnd) {
  using testing::ElementsAre;
  EXPECT_THAT(Evaluations(""), ElementsAre(3, 6, 9, 12, 14));
  EXPECT_THAT(Evaluations("evaluation {}"), ElementsAre(14));
  EXPECT_THAT(Evaluations("evaluation {every_steps: 5}"), ElementsAre(5, 10, 14));
  EXPECT_THAT(Evaluations("evaluation {every_steps: 5 every_epochs: 2 at_start: true}"),
              ElementsAre(0, 5, 6, 10, 12, 14));
}

TEST(PlanTest, BarriersAreAtEachEpochsEndAndEachEvaluation) {
  const Plan plan = PlanWith("evaluation {every_steps: 5}");
  std::vector<int64_t> barriers;
  for (int64_t steps = 0; steps < plan.total_steps();) {
    steps = barriers.emplace_back(plan.NextBarrier(steps));
  }
  EXPECT_THAT(barriers, testing::ElementsAre(3, 5, 6, 9, 10, 12, 14));
}

}  // namespace
}  // namespace gradsum
