#include "server/metrics/trace_file.h"

#include <nlohmann/json.hpp>

#include "common/protocol/timeline.h"
#include "tests/support/protos.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using nlohmann::json;
using test::FailsWith;
using test::IsOk;

// Two milliseconds that ended as the message was sent.
v1::Spans SentAt(int64_t time) {
  return test::Proto<v1::Spans>("spans {lane: 'cpu 0' name: 'forward' begin: ", time - 2'000'000,
                                " end: ", time, "} sent_at: ", time);
}

class TraceFileTest : public testing::Test {
 protected:
  json Events() const { return json::parse(test::ReadFile(path)); }

  const test::ScratchDir folder;
  const std::filesystem::path path = folder.path() / "trace.json";
};

TEST_F(TraceFileTest, IsWholeAfterEachCallAndKeepsNamesAsText) {
  const auto trace = *TraceFile::Create(path);
  EXPECT_EQ(Events(), json::array());
  ASSERT_THAT(trace->Add("a \"host\"]\n\xff", SentAt(0), SteadyNanos() + 3'000'000), IsOk());
  const json events = Events();
  ASSERT_EQ(events.size(), 3);
  EXPECT_EQ(events[0]["args"]["name"], "a \"host\"]\n\uFFFD");
  EXPECT_EQ(events[1]["args"]["name"], "cpu 0");
  EXPECT_EQ(events[2]["dur"], 2000);
}

TEST_F(TraceFileTest, LinesUpHostsWhoseClocksDifferAndIgnoresALateMessage) {
  constexpr int64_t kDay = 86'400'000'000'000;
  const auto trace = *TraceFile::Create(path);
  const int64_t now = SteadyNanos() + 3'000'000;
  ASSERT_THAT(trace->Add("a", SentAt(0), now), IsOk());
  ASSERT_THAT(trace->Add("b", SentAt(kDay), now), IsOk());
  ASSERT_THAT(trace->Add("b", SentAt(kDay + 5'000'000), now + 900'000'000), IsOk());
  const json events = Events();
  EXPECT_EQ(events[5]["ts"], events[2]["ts"]);
  EXPECT_EQ(events[6]["ts"], events[2]["ts"].get<double>() + 5000);
  EXPECT_NE(events[5]["tid"], events[2]["tid"]);
}

TEST_F(TraceFileTest, KeepsALanesSpansApartWhenAQuickerMessageCorrectsItsClock) {
  const auto trace = *TraceFile::Create(path);
  const int64_t now = SteadyNanos() + 3'000'000;
  ASSERT_THAT(trace->Add("a", SentAt(0), now), IsOk());
  ASSERT_THAT(trace->Add("a", SentAt(2'000'000), now + 1'000'000), IsOk());
  const json events = Events();
  EXPECT_EQ(events[3]["ts"], events[2]["ts"].get<double>() + 2000);
  EXPECT_EQ(events[3]["dur"], 1000);
}

TEST_F(TraceFileTest, ReplacesAnEarlierTraceButNoOtherFile) {
  ASSERT_THAT(TraceFile::Create(path), IsOk());
  ASSERT_THAT((*TraceFile::Create(path))->Add("a", SentAt(0), 0), IsOk());
  EXPECT_THAT(TraceFile::Create(path), IsOk());
  const auto job = folder.Write("job.yaml", "[1, 2]");
  EXPECT_THAT(TraceFile::Create(job), FailsWith(absl::StatusCode::kInvalidArgument, "not a trace"));
  EXPECT_EQ(test::ReadFile(job), "[1, 2]");
  EXPECT_THAT(TraceFile::Create(folder.path() / "missing/trace.json"),
              FailsWith(absl::StatusCode::kInvalidArgument, "No such file"));
}

}  // namespace
}  // namespace gradsum
