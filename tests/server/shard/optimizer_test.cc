#include <random>
#include <vector>

#include <absl/time/clock.h>
#include <nlohmann/json.hpp>

#include "common/base/child_process.h"
#include "common/config/job_file.h"
#include "server/shard/blocking_calls.h"
#include "tests/support/protos.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/sgd_shard.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using nlohmann::json;
using test::IsOk;

// In the job file's spelling, which is torch.optim's. What is left out tests the defaults.
constexpr char kOptimizers[] = R"([
  {"name": "sgd"}, {"name": "adam"}, {"name": "adamw"}, {"name": "rmsprop"}, {"name": "adagrad"},
  {"name": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
  {"name": "sgd", "lr": 0.1, "momentum": 0.8, "nesterov": true, "maximize": true},
  {"name": "sgd", "lr": 0.1, "groups": [{"match": "p3", "momentum": 0.5, "lr": 0.3}]},
  {"name": "adam", "lr": 0.05, "betas": [0.7, 0.6], "eps": 0.001, "weight_decay": 0.2},
  {"name": "adam", "lr": 0.05, "betas": [0.9, 0.3], "amsgrad": true, "maximize": true},
  {"name": "adamw", "lr": 0.05, "weight_decay": 0.3, "betas": [0.9, 0.3],
   "groups": [{"match": "p2", "weight_decay": 0}, {"match": "p4", "amsgrad": true}]},
  {"name": "adamw", "lr": 0.05, "weight_decay": 0.3, "maximize": true},
  {"name": "rmsprop", "alpha": 0.8, "momentum": 0.7, "weight_decay": 0.1, "eps": 0.001},
  {"name": "rmsprop", "alpha": 0.9, "centered": true, "maximize": true, "eps": 0.001},
  {"name": "adagrad", "lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "maximize": true,
   "initial_accumulator_value": 0.5}
])";

json MakeTrial() {
  std::mt19937 random(3);
  const auto draw = [&] {
    std::vector<float> values(0 + 1 + 7 + 65 + 4099);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    return values;
  };
  json trial = {{"sizes", {0, 1, 7, 65, 4099}}, {"weights", draw()}};
  trial["optimizers"] = json::parse(kOptimizers);
  for (int step = 0; step < 6; ++step) {
    // One tensor starts late and another pauses, so their step counts lag.
    trial["steps"].push_back({{"gradient", draw()},
                              {"lr_factor", 1 - 0.1 * step},
                              {"used", {true, true, step >= 2, step % 2 == 0, true}}});
  }
  return trial;
}

void PushAll(Shard& shard, uint64_t attempt, const std::vector<float>& values, const json& step) {
  const Layout& layout = shard.layout();
  for (int64_t chunk = 0; chunk < layout.chunks(); ++chunk) {
    auto header = test::Proto<v1::PushHeader>("shares: 1 attempt: ", attempt,
                                              " base: ", attempt - 1, " chunk: ", chunk);
    header.set_lr_factor(step["lr_factor"].get<double>());
    const Extent extent = layout.Chunk(chunk);
    for (const Segment& segment : layout.Segments(extent)) {
      header.mutable_used()->push_back(step["used"][segment.tensor].get<bool>() ? 1 : 0);
    }
    ASSERT_THAT(PushAndWait(shard, header,
                            BytesOf(absl::MakeSpan(values).subspan(extent.begin, extent.size))),
                IsOk());
  }
}

std::vector<float> TrainOnAShard(const v1::Optimizer& optimizer, const json& trial) {
  v1::ShardSetup setup;
  *setup.mutable_partition() = test::FlatPartition({0, 1, 7, 65, 4099}, 1, 1000);
  *setup.mutable_optimizer() = optimizer;
  const std::shared_ptr<Shard> shard = *Shard::Create(setup, [](const v1::ServeRequest& report) {
    ASSERT_FALSE(report.has_failure()) << report.failure().message();
  });
  uint64_t version = 1;
  PushAll(*shard, version, trial["weights"].get<std::vector<float>>(), trial["steps"][0]);
  for (const json& step : trial["steps"]) {
    PushAll(*shard, ++version, step["gradient"].get<std::vector<float>>(), step);
  }
  std::vector<float> weights;
  for (int64_t chunk = 0; chunk < shard->layout().chunks() && !testing::Test::HasFailure();
       ++chunk) {
    const auto part =
        test::FloatsIn(PullAndWait(*shard, version, chunk, v1::PullRequest::FORM_MASTER, [] {
                         return true;
                       }).value_or(Bytes()));
    weights.insert(weights.end(), part.begin(), part.end());
  }
  return weights;
}

TEST(Optimizers, EqualTorchOptimOnTensorsOfAwkwardSizes) {
  const json trial = MakeTrial();
  const test::ScratchDir folder;
  folder.Write("trial.json", trial.dump());
  const auto python = ChildProcess::Start({PYTHON_WITH_TORCH, REFERENCE_SCRIPT, folder.path()});
  ASSERT_THAT(python, IsOk());
  ASSERT_EQ((*python)->WaitUntil(absl::Now() + absl::Seconds(90)), absl::OkStatus());
  const json expected = json::parse(test::ReadFile(folder.path() / "expected.json"));

  for (size_t i = 0; i < trial["optimizers"].size(); ++i) {
    const json job = {
        {"task", "t"}, {"batch_size", 1}, {"steps", 1}, {"optimizer", trial["optimizers"][i]}};
    SCOPED_TRACE(job.dump());
    const absl::StatusOr<v1::Job> parsed = LoadJob(folder.Write("job.yaml", job.dump()), {});
    ASSERT_THAT(parsed, IsOk());
    EXPECT_THAT(
        TrainOnAShard(parsed->optimizer(), trial),
        testing::Pointwise(testing::FloatNear(2e-6), expected[i].get<std::vector<float>>()));
  }
}

}  // namespace
}  // namespace gradsum
