#include "common/config/schedule.h"

#include <vector>

#include <gmock/gmock.h>

namespace gradsum {
namespace {

v1::Schedule Schedule(v1::Decay decay, double end_factor = 0) {
  v1::Schedule schedule;
  schedule.set_decay(decay);
  schedule.set_end_factor(end_factor);
  return schedule;
}

void ExpectFactors(const v1::Schedule& schedule, const std::vector<double>& expected) {
  const int64_t total = std::ssize(expected);
  for (int64_t step = 0; step < total; ++step) {
    EXPECT_NEAR(ScheduleFactor(schedule, step, total), expected[step], 1e-11) << "step " << step;
  }
}

// The "EqualsTorch" values are the rates that torch 2.11's schedulers give an optimizer with lr=1.

TEST(ScheduleTest, LinearEqualsTorch) {
  // LinearLR(start_factor=1, end_factor=0 and 0.25, total_iters=6)
  ExpectFactors(Schedule(v1::DECAY_LINEAR),
                {1, 0.833333333333, 0.666666666667, 0.5, 0.333333333333, 0.166666666667});
  ExpectFactors(Schedule(v1::DECAY_LINEAR, 0.25), {1, 0.875, 0.75, 0.625, 0.5, 0.375});
}

TEST(ScheduleTest, CosineEqualsTorch) {
  // CosineAnnealingLR(T_max=6, eta_min=0 and 0.1)
  ExpectFactors(Schedule(v1::DECAY_COSINE), {1, 0.933012701892, 0.75, 0.5, 0.25, 0.066987298108});
  ExpectFactors(Schedule(v1::DECAY_COSINE, 0.1),
                {1, 0.939711431703, 0.775, 0.55, 0.325, 0.160288568297});
}

TEST(ScheduleTest, PolyEqualsTorch) {
  // PolynomialLR(total_iters=6, power=0.9)
  v1::Schedule poly = Schedule(v1::DECAY_POLY);
  poly.set_power(0.9);
  ExpectFactors(
      poly, {1, 0.848666146789, 0.694253162662, 0.535886731268, 0.372041058011, 0.199371866475});
}

TEST(ScheduleTest, StepEqualsTorchAndCountsFromTheEndOfWarmup) {
  // StepLR(step_size=2, gamma=0.3)
  v1::Schedule step = Schedule(v1::DECAY_STEP);
  step.set_step_size(2);
  step.set_gamma(0.3);
  ExpectFactors(step, {1, 1, 0.3, 0.3, 0.09, 0.09});
  step.set_warmup_steps(1);
  ExpectFactors(step, {1, 1, 1, 0.3, 0.3, 0.09});
}

TEST(ScheduleTest, DecaysOverTheStepsAfterWarmup) {
  v1::Schedule linear = Schedule(v1::DECAY_LINEAR);
  linear.set_warmup_steps(4);
  ExpectFactors(linear, {0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25});
}

TEST(ScheduleTest, WarmupMayFillOrOutlastTheRun) {
  v1::Schedule cosine = Schedule(v1::DECAY_COSINE);
  cosine.set_warmup_steps(4);
  ExpectFactors(cosine, {0.25, 0.5, 0.75, 1});
  ExpectFactors(cosine, {0.25, 0.5});
  EXPECT_EQ(ScheduleFactor(cosine, 4, 4), 0);
}

TEST(ScheduleTest, ConstantStaysAtOne) { ExpectFactors(Schedule(v1::DECAY_CONSTANT), {1, 1, 1}); }

}  // namespace
}  // namespace gradsum
