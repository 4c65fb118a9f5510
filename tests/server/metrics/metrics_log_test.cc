#include "server/metrics/metrics_log.h"

#include <sys/resource.h>

#include <csignal>
#include <limits>
#include <string>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "tests/support/scratch_dir.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::FailsWith;
using test::IsOk;
using ::testing::EndsWith;
using ::testing::HasSubstr;

constexpr absl::Time kNow = absl::FromUnixMillis(1'700'000'000'250);

Record Step() {
  return {.step = 7,
          .epoch = 2,
          .samples = 128,
          .workers = 3,
          .loss = 0.5,
          .losses = {{"heat", 0.25}, {"size", 2.5}},
          .metrics = {{"accuracy", 0.75}},
          .lr = 0.001,
          .grad_norm = 1.5,
          .seconds = {0.25, 1.0 / 3, 2, 0},
          .bytes_sent = 4096};
}

// Reads while the log is still open, as someone following the run does.
std::string Logged(const std::vector<Record>& records) {
  const test::ScratchDir dir;
  const auto path = dir.Write("metrics.jsonl", "an earlier run\n");
  absl::StatusOr<MetricsLog> log = MetricsLog::Open(path);
  for (const Record& record : records) EXPECT_THAT(log.value().Append(record, kNow), IsOk());
  return test::ReadFile(path);
}

TEST(MetricsLogTest, WritesAStepAsOneFlatObjectInTheDocumentedOrder) {
  EXPECT_EQ(Logged({Step()}),
            R"({"split":"train","step":7,"epoch":2,"time":1700000000.25,"samples":128,)"
            R"("workers":3,"lr":0.001,"grad_norm":1.5,"loss":0.5,"loss/heat":0.25,)"
            R"("loss/size":2.5,"metric/accuracy":0.75,"seconds/data":0.25,)"
            R"("seconds/compute":0.333333,"seconds/network":2.0,"seconds/wait":0.0,)"
            R"("bytes_sent":4096})"
            "\n");
}

TEST(MetricsLogTest, AppendsAnEvaluationWithoutRateOrNormOrALossThatItLacks) {
  const Record eval = {.evaluation = true, .step = 7, .epoch = 2, .samples = 10, .workers = 1};
  EXPECT_EQ(Logged({Step(), eval}),
            Logged({Step()}) +
                R"({"split":"eval","step":7,"epoch":2,"time":1700000000.25,"samples":10,)"
                R"("workers":1})"
                "\n");
}

TEST(MetricsLogTest, OnlyAnEvaluationOutsideARunHasNoStep) {
  EXPECT_THAT(Logged({{.evaluation = true, .at_start = true}}), HasSubstr(R"("step":0,"epoch":0)"));
  EXPECT_THAT(Logged({{.evaluation = true}}), testing::Not(HasSubstr("step")));
}

TEST(MetricsLogTest, MarksASkippedStepAndWritesNonFiniteNumbersAsNull) {
  Record record = Step();
  record.skipped = true;
  record.loss = std::numeric_limits<double>::quiet_NaN();
  record.grad_norm = std::numeric_limits<double>::infinity();
  record.losses["heat"] = -std::numeric_limits<double>::infinity();
  const std::string line = Logged({record});
  EXPECT_THAT(line, HasSubstr(R"("grad_norm":null,"loss":null,"loss/heat":null,)"));
  EXPECT_THAT(line, EndsWith(",\"skipped\":true}\n"));
}

TEST(MetricsLogTest, KeepsAnyNameValidJson) {
  EXPECT_THAT(Logged({{.metrics = {{"a\"\\\n\x1b é \xff", 1}}}}),
              HasSubstr(R"("metric/a\"\\\n\u001b \u00e9 \ufffd":1.0,)"));
}

TEST(MetricsLogTest, OpeningCutsWhatCameAfterTheCheckpoint) {
  const std::string step = "{\"split\":\"train\",\"step\":1}\n";
  const std::string evaluation = "{\"split\":\"eval\",\"step\":1}\n";
  const auto opened = [&](const std::string& rest, bool evaluation_due) {
    const test::ScratchDir dir;
    const auto path = dir.Write("metrics.jsonl", step + evaluation + rest);
    std::string visited;
    const MetricsLog::Cut cut =
        MetricsLog::FindCut(path, /*steps=*/1, evaluation_due,
                            [&](const auto& line) { visited += line.dump() + "\n"; });
    EXPECT_THAT(MetricsLog::Open(path, cut.kept_bytes), IsOk());
    EXPECT_EQ(visited, test::ReadFile(path));
    return test::ReadFile(path);
  };
  EXPECT_EQ(opened("{\"step\":2}\n", false), step + evaluation);
  EXPECT_EQ(opened("{\"split\":\"tr", false), step + evaluation);
  EXPECT_EQ(opened("", true), step);
}

TEST(MetricsLogTest, ALineThatMeetsAFullDiskIsWrittenWholeLater) {
  const test::ScratchDir dir;
  MetricsLog log = MetricsLog::Open(dir.path() / "metrics.jsonl").value();
  rlimit limit = {};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit tight = {10, limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const absl::Status full = log.Append(Step(), kNow);
  setrlimit(RLIMIT_FSIZE, &limit);
  EXPECT_FALSE(full.ok());
  EXPECT_THAT(log.Append(Step(), kNow), IsOk());
  EXPECT_EQ(test::ReadFile(dir.path() / "metrics.jsonl"), Logged({Step(), Step()}));
}

TEST(MetricsLogTest, NamesAFileThatCannotBeCreated) {
  const test::ScratchDir dir;
  EXPECT_THAT(MetricsLog::Open(dir.path() / "absent/metrics.jsonl"),
              FailsWith(absl::StatusCode::kNotFound, "absent/metrics.jsonl"));
}

TEST(MetricsLogTest, ReportsAFullDiskAndKeepsFailing) {
  absl::StatusOr<MetricsLog> log = MetricsLog::Open("/dev/full");
  ASSERT_THAT(log, IsOk());
  EXPECT_THAT(log->Append(Step(), kNow),
              FailsWith(absl::StatusCode::kResourceExhausted, "/dev/full: No space left"));
  EXPECT_FALSE(log->Append(Step(), kNow).ok());
}

}  // namespace
}  // namespace gradsum
