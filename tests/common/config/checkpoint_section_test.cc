#include "tests/common/config/job_fixture.h"

namespace gradsum {
namespace {

using test::kMinimalJob;
using ::testing::HasSubstr;

class CheckpointSectionTest : public test::JobFixture {
 protected:
  // A job whose `checkpoint` is on line 5.
  static std::string With(const std::string& value) { return kMinimalJob + "checkpoint: " + value; }

  std::string Read(const std::string& value, const Overrides& overrides = {}) const {
    return Load(With(value), overrides).checkpoint().ShortDebugString();
  }
};

TEST_F(CheckpointSectionTest, KeepsTheDefaultsOfWhatIsLeftOut) {
  for (const char* value : {"true", "{}", "{keep: null, best: null}"}) {
    EXPECT_EQ(Read(value), "enabled: true every_minutes: 10 keep: 3");
  }
  EXPECT_EQ(Read("{every_steps: 500, best: {max: accuracy}}"),
            "enabled: true every_steps: 500 every_minutes: 10 keep: 3 "
            "best { key: \"accuracy\" maximize: true }");
  EXPECT_EQ(Read("{every_minutes: 0.5, keep: 1, best: {min: loss}}"),
            "enabled: true every_minutes: 0.5 keep: 1 best { key: \"loss\" }");
}

TEST_F(CheckpointSectionTest, ZeroTurnsATimerOffAndFalseTurnsAllOff) {
  EXPECT_EQ(Read("{every_steps: 0, every_minutes: 0}"), "enabled: true keep: 3");
  EXPECT_EQ(Read("false"), "");
}

TEST_F(CheckpointSectionTest, MistakesGiveTheLineAndASuggestion) {
  EXPECT_EQ(Error(With("\n  every_step: 5")),
            R"(job.yaml:6: unknown key "every_step" in checkpoint; did you mean "every_steps"?)");
  EXPECT_EQ(Error(With("{keep: 0}")), R"(job.yaml:5: checkpoint.keep must be at least 1, not "0")");
  EXPECT_THAT(Error(With("{every_minutes: -1}")), HasSubstr("every_minutes must be at least 0"));
  EXPECT_THAT(Error(With("{every_steps: 1.5}")), HasSubstr("every_steps must be a whole number"));
  for (const char* value : {"500", "[]"}) {
    EXPECT_THAT(Error(With(value)), HasSubstr("checkpoint must be false, or a map such as"));
  }
  EXPECT_THAT(Error(With("{best: accuracy}")), HasSubstr("best must be a map such as {max:"));
  EXPECT_THAT(Error(With("{best: {mx: a}}")), HasSubstr(R"(did you mean "max"?)"));
  for (const char* value : {"{best: {}}", "{best: {max: a, min: b}}"}) {
    EXPECT_THAT(Error(With(value)), HasSubstr("checkpoint.best needs either max or min"));
  }
  EXPECT_THAT(Error(kMinimalJob + "deterministic: 1"), HasSubstr("must be true or false"));
}

TEST_F(CheckpointSectionTest, OverridesTurnItOnAndOff) {
  for (const char* value : {"", "true", "false", "{every_steps: 9}"}) {
    EXPECT_EQ(Read(value, {"checkpoint.every_steps=5"}),
              "enabled: true every_steps: 5 every_minutes: 10 keep: 3");
    EXPECT_EQ(Read(value, {"checkpoint=false"}), "");
  }
  EXPECT_THAT(Read("{best: {max: accuracy}}", {"checkpoint.best.min=loss"}),
              HasSubstr("best { key: \"loss\" }"));
  EXPECT_TRUE(Load(kMinimalJob, {"deterministic=true"}).deterministic());
}

TEST_F(CheckpointSectionTest, YamlOutputShowsDefaultsAndReadsBack) {
  EXPECT_THAT(JobToYaml(Load(kMinimalJob)),
              HasSubstr("checkpoint:\n  every_steps: 0\n  every_minutes: 10.0\n  keep: 3\n"
                        "  best: null\ndeterministic: false\n"));
  for (const char* value : {"false", "{every_steps: 7, every_minutes: 0, best: {min: 'a: b}'}}",
                            "{every_minutes: 0.1, keep: 9, best: {max: metric/F1}}"}) {
    const v1::Job job = Load(With(value));
    EXPECT_EQ(Settings(Load(JobToYaml(job))), Settings(job));
  }
}

}  // namespace
}  // namespace gradsum
