#include <set>
#include <tuple>
#include <utility>

#include <gmock/gmock.h>

#include "common/base/process_setup.h"
#include "common/tensor/compute_threads.h"
#include "tests/simulation/cluster.h"

namespace gradsum::simulation {
namespace {

// The first seed, and the one after the last.
using Seeds = std::pair<int, int>;

using Mode = v1::Consistency::Mode;

void AddAnyHooks(Problem& problem, Schedule& schedule) {
  problem.job.mutable_checkpoint()->set_enabled(schedule.Below(3) != 0);
  if (schedule.Below(4) == 0) {
    const int64_t step = 1 + schedule.Below(problem.job.steps());
    problem.stops_in_evaluation = problem.EvaluatesAfter(step) && schedule.Below(2) == 0;
    problem.stops_after = step;
  }
  if (schedule.Below(3) == 0) problem.flaw = static_cast<Problem::Flaw>(1 + schedule.Below(3));
  problem.flawed_step = 1 + schedule.Below(problem.last_step());
  problem.has_unlike_devices = problem.flaw != Problem::Flaw::kImpureHook && schedule.Below(3) == 0;
}

Problem AnyProblem(Schedule& schedule, Mode mode, v1::Update update) {
  Problem problem;
  v1::Job& job = problem.job;
  const bool sync = mode == v1::Consistency::MODE_SYNC;
  job.set_update(update);
  job.set_batch_size(sync ? 7 : 3);
  job.set_steps(sync ? 4 : 7);
  job.mutable_optimizer()->set_algorithm(v1::ALGORITHM_SGD);
  job.mutable_optimizer()->mutable_defaults()->set_lr(1);
  job.mutable_optimizer()->mutable_defaults()->set_momentum(1);
  job.set_deterministic(sync && schedule.Below(4) == 0);
  job.mutable_checkpoint()->set_enabled(schedule.Below(8) != 0);
  job.mutable_checkpoint()->set_every_steps(schedule.Below(3));
  job.mutable_checkpoint()->set_every_minutes(0.1 * schedule.Below(2));

  v1::Consistency& consistency = *job.mutable_consistency();
  consistency.set_mode(mode);
  if (mode == v1::Consistency::MODE_ASYNC) consistency.set_max_staleness(schedule.Below(4));
  if (mode == v1::Consistency::MODE_LOCAL) {
    // Enough for two workers to have two samples each.
    job.set_batch_size(4);
    consistency.set_steps(1 + schedule.Below(5));
    consistency.set_outer_lr(1);
    consistency.set_outer_momentum(1);
    return problem;
  }
  job.set_clip_grad_norm(schedule.Below(3) == 0 ? 15 : 0);
  problem.table = static_cast<Problem::Table>(schedule.Below(3));
  if (problem.on_devices()) {
    AddAnyHooks(problem, schedule);
    // Only a job without tables can go on from a worker's state.
    if (schedule.Below(2) == 0) problem.table = Problem::Table::kNone;
  }
  if (problem.table == Problem::Table::kNone) return problem;
  v1::ParameterGroup& group = *job.mutable_optimizer()->add_groups();
  group.set_match("table");
  group.mutable_settings()->set_lr(1);
  return problem;
}

// The order and staleness that the log claims, as far as the job allows them.
std::vector<Problem::Step> StepsIn(const std::vector<Record>& log, const Problem& problem,
                                   Schedule& schedule) {
  const int64_t most = problem.job.consistency().max_staleness();
  std::vector<Problem::Step> steps;
  std::set<int64_t> batches;
  for (const Record& record : log) {
    if (record.evaluation) continue;
    const int64_t batch = (most > 0 ? record.batch : record.step) - 1;
    Require(batch >= 0 && batch < problem.job.steps() && batches.insert(batch).second,
            "each batch is applied once");
    Require(batch / problem.batches_in_epoch() == record.epoch - 1, "epochs don't mix");
    const double clip = problem.job.clip_grad_norm();
    if (clip > 0 && record.grad_norm > clip) schedule.Note("clipped steps");
    Require(record.staleness <= most, "no gradient is too stale");
    if (most > 0 && record.staleness == most) schedule.Note("gradients as stale as allowed");
    steps.push_back({batch, record.staleness});
  }
  return steps;
}

// Its step, the samples that it counted, and for an evaluation the sum of the weights.
using Line = std::tuple<int64_t, double, std::optional<double>>;

void CheckResult(const Disk& disk, const Problem& problem, Schedule& schedule) {
  const std::vector<Problem::Step> steps = StepsIn(disk.log, problem, schedule);
  ASSERT_EQ(std::ssize(steps), problem.last_step());
  if (problem.last_step() < problem.job.steps()) schedule.Note("stops by the task");
  const std::vector<Weights> history = problem.Train(steps);
  std::vector<Line> expected;
  for (int64_t step = 1; step <= problem.last_step(); ++step) {
    const int64_t batch = steps[step - 1].batch;
    expected.emplace_back(step, Mask(problem.Begin(batch), problem.End(batch)), std::nullopt);
    if (!problem.EvaluatesAfter(step)) continue;
    expected.emplace_back(step, Mask(0, kEvalSamples), SumOf(history[step]));
  }
  std::vector<Line> log;
  log.reserve(disk.log.size());
  for (const Record& r : disk.log) {
    log.emplace_back(r.step, r.metrics.at("seen"),
                     r.evaluation ? std::optional(r.metrics.at("weights")) : std::nullopt);
  }
  ASSERT_EQ(log, expected);
  ASSERT_EQ(disk.model, history.back());
}

void RunToTheEnd(Problem& problem, Schedule& schedule) {
  problem.in_order = problem.TrainInOrder();
  Disk disk;
  Workers survivors;
  while (!disk.model) {
    Require(disk.incarnations < 100, "the job doesn't start over for ever");
    Cluster cluster(problem, schedule, disk);
    survivors = cluster.Run(std::move(survivors));
    if (cluster.has_failed()) problem.flaw = Problem::Flaw::kNone;
  }
  CheckResult(disk, problem, schedule);
}

class SimulationTest : public testing::TestWithParam<Seeds> {
 protected:
  static void RunSchedules(Mode mode, v1::Update update, std::vector<const char*> events) {
    SetUpProcess();
    UseComputeThreads(1);
    Tally tally;
    for (int seed = GetParam().first; seed < GetParam().second; ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      Schedule schedule(seed, tally);
      Problem problem = AnyProblem(schedule, mode, update);
      ASSERT_NO_THROW(RunToTheEnd(problem, schedule));
      if (HasFailure()) return;
    }
    events.insert(events.end(),
                  {"drops", "duplicates", "frozen workers that wake", "full devices", "full disks",
                   "joins", "reattached workers", "reloaded workers", "leaving workers", "resumes",
                   "server crashes", "shard crashes", "stop signals", "superseded pulls",
                   "waits for a worker", "worker crashes"});
    for (const char* event : events) EXPECT_GT(tally[event], 0) << "no schedule had " << event;
  }
};

TEST_P(SimulationTest, AnyScheduleEndsWithTheOneDeviceResult) {
  RunSchedules(v1::Consistency::MODE_SYNC, v1::UPDATE_SHARDS, {"clipped steps"});
}

TEST_P(SimulationTest, AnyScheduleOfUpdatesOnDevicesEndsWithTheOneDeviceResult) {
  RunSchedules(v1::Consistency::MODE_SYNC, v1::UPDATE_DEVICES,
               {"checkpoints that lose their source",
                "clipped steps",
                "failing hosts",
                "failures in the update",
                "final models that lose their source",
                "followers",
                "handovers",
                "impure hooks",
                "kept gradients",
                "offers of a state that was rolled back",
                "realigned devices",
                "receivers lost in a transfer",
                "recovered records",
                "restarts ahead of the checkpoint",
                "restarts without a checkpoint",
                "snapshots for joiners",
                "snapshots for workers that missed a commit",
                "snapshots from failed devices",
                "sources lost in a transfer",
                "steps kept after a failure",
                "stops by the task",
                "unwritten records",
                "workers restored from disk"});
}

TEST_P(SimulationTest, AnyAsyncScheduleEndsAsItsLogSays) {
  RunSchedules(v1::Consistency::MODE_ASYNC, v1::UPDATE_SHARDS,
               {"clipped steps", "gradients as stale as allowed", "resumes that owe batches"});
}

TEST_P(SimulationTest, AnyScheduleOfLocalStepsCountsEachRoundOnce) {
  RunSchedules(v1::Consistency::MODE_LOCAL, v1::UPDATE_SHARDS, {});
}

INSTANTIATE_TEST_SUITE_P(First, SimulationTest, testing::Values(Seeds{0, 1000}));
INSTANTIATE_TEST_SUITE_P(Long, SimulationTest,
                         testing::Values(Seeds{1000, 3000}, Seeds{3000, 5000}, Seeds{5000, 7000}));

}  // namespace
}  // namespace gradsum::simulation
