#include <tuple>

#include <gmock/gmock.h>

#include "common/base/process_setup.h"
#include "common/tensor/compute_threads.h"
#include "tests/simulation/cluster.h"

namespace gradsum::simulation {
namespace {

constexpr int kParts = 4;
constexpr int kSchedulesInPart = 2500;

v1::Job AnyJob(Schedule& schedule) {
  v1::Job job;
  job.set_batch_size(kBatchSize);
  job.set_steps(kSteps);
  job.mutable_optimizer()->set_algorithm(v1::ALGORITHM_SGD);
  job.mutable_optimizer()->mutable_defaults()->set_lr(1);
  job.mutable_optimizer()->mutable_defaults()->set_momentum(1);
  // Never reached, but the shards then wait to be told so.
  job.set_clip_grad_norm(schedule.Below(3) == 0 ? 1e9 : 0);
  job.mutable_checkpoint()->set_enabled(schedule.Below(8) != 0);
  job.mutable_checkpoint()->set_every_steps(schedule.Below(3));
  job.mutable_checkpoint()->set_every_minutes(0.1 * schedule.Below(2));
  return job;
}

// Whether it is an evaluation, its step, and the samples that it counted.
using Line = std::tuple<bool, int64_t, double>;

std::vector<Line> ExpectedLog() {
  std::vector<Line> lines;
  for (int64_t step = 0; step < kSteps; ++step) {
    lines.emplace_back(false, step + 1, Mask(BatchBegin(step), BatchEnd(step)));
    if (BatchEnd(step) == kSamples) lines.emplace_back(true, step + 1, Mask(0, kEvalSamples));
  }
  return lines;
}

class SimulationTest : public testing::TestWithParam<int> {};

TEST_P(SimulationTest, AnyScheduleEndsWithTheOneDeviceResult) {
  SetUpProcess();
  UseComputeThreads(1);
  Tally tally;
  for (int seed = GetParam() * kSchedulesInPart; seed < (GetParam() + 1) * kSchedulesInPart;
       ++seed) {
    Schedule schedule(seed, tally);
    const v1::Job job = AnyJob(schedule);
    Disk disk;
    while (!disk.model) ASSERT_NO_THROW(Cluster(job, schedule, disk).Run()) << "seed " << seed;

    std::vector<Line> log;
    log.reserve(disk.log.size());
    for (const Record& r : disk.log) log.emplace_back(r.evaluation, r.step, r.metrics.at("seen"));
    ASSERT_EQ(log, ExpectedLog()) << "seed " << seed;
    ASSERT_EQ(disk.model, TrainOnOneDevice().back()) << "seed " << seed;
  }
  for (const char* event :
       {"duplicates", "frozen workers that wake", "full devices", "full disks", "joins",
        "leaving workers", "resumes", "server crashes", "shard crashes", "stop signals",
        "superseded pulls", "waits for a worker", "worker crashes"}) {
    EXPECT_GT(tally[event], 0) << "no schedule had " << event;
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, SimulationTest, testing::Range(0, kParts));

}  // namespace
}  // namespace gradsum::simulation
