#include "common/config/job_changes.h"
#include "tests/common/config/job_fixture.h"

namespace gradsum {
namespace {

using test::kMinimalJob;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class ConsistencySectionTest : public test::JobFixture {
 protected:
  // A job whose `consistency` is on line 5.
  static std::string With(const std::string& value) {
    return kMinimalJob + "consistency: " + value;
  }

  std::string Read(const std::string& value, const Overrides& overrides = {}) const {
    return Load(With(value), overrides).consistency().ShortDebugString();
  }
};

TEST_F(ConsistencySectionTest, SyncIsTheSameJobAsNone) {
  for (const char* value : {"sync", "{mode: sync}", "null"}) {
    EXPECT_EQ(Settings(Load(With(value))), Settings(Load(kMinimalJob)));
  }
}

TEST_F(ConsistencySectionTest, LocalModeHasDiLoCosDefaults) {
  EXPECT_EQ(Read("{mode: local, steps: 5}"),
            "mode: MODE_LOCAL steps: 5 outer_lr: 0.7 outer_momentum: 0.9");
  EXPECT_EQ(Read("local", {"consistency.steps=2", "consistency.outer.momentum=0"}),
            "mode: MODE_LOCAL steps: 2 outer_lr: 0.7");
}

TEST_F(ConsistencySectionTest, MistakesGiveTheLineAndTheCause) {
  EXPECT_EQ(Error(With("{mode: async, steps: 3}")),
            "job.yaml:5: consistency.steps is a setting of local, not of async");
  for (const auto& [value, cause] : std::vector<std::pair<std::string, std::string>>{
           {"async", "max_staleness is required"},
           {"{max_staleness: 2}", "mode is required"},
           {"asynk", "did you mean \"async\"?"},
           {"[async]", "must be a mode or a map"},
           {"{mode: async, max_stalness: 2}", "did you mean \"max_staleness\"?"},
           {"{mode: async, max_staleness: -1}", "max_staleness must be"},
           {"{mode: async, max_staleness: 1}\nwire: int8", "wire: int8"},
           {"{mode: async, max_staleness: 1}\ndeterministic: true", "deterministic: true"},
           {"{mode: local, steps: 0}", "steps must be at least 1"},
           {"{mode: local, steps: 10001}", "10000"},
           {"{mode: local, steps: 2, outer: 0.7}", "outer must be"},
           {"{mode: local, steps: 2, outer: {momentum: 1}}", "momentum must be"}}) {
    EXPECT_THAT(Error(With(value)), HasSubstr(cause));
  }
}

TEST_F(ConsistencySectionTest, YamlOutputReadsBack) {
  for (const char* value : {"sync", "{mode: async, max_staleness: 0}",
                            "{mode: local, steps: 7, outer: {lr: 1, momentum: 0}}"}) {
    const v1::Job job = Load(With(value), {"optimizer.groups=[{match: e, name: sparse_adam}]"});
    EXPECT_EQ(Settings(Load(JobToYaml(job))), Settings(job));
  }
}

TEST_F(ConsistencySectionTest, StreamShardsNeedSyncModeAndMustDivideTheBatch) {
  const v1::Job job = Load(With("sync"), {"stream_shards=4"});
  EXPECT_EQ(Load(JobToYaml(job)).stream_shards(), 4);
  EXPECT_THAT(Error(With("sync"), {"stream_shards=3"}), HasSubstr("must divide batch_size"));
  EXPECT_THAT(Error(With("{mode: local, steps: 2}"), {"stream_shards=4"}),
              HasSubstr("can't be used in async or local mode"));
}

TEST_F(ConsistencySectionTest, OnlyTheStalenessMayChangeOnResume) {
  const auto changes = [&](const std::string& before, const std::string& now) {
    const v1::Job first = Load(With(before));
    std::vector<std::string> texts;
    for (const JobChange& one : IncompatibleChanges(first, Load(With(now)))) {
      texts.push_back(one.text);
    }
    return texts;
  };
  EXPECT_THAT(changes("{mode: async, max_staleness: 1}", "{mode: async, max_staleness: 9}"),
              IsEmpty());
  EXPECT_THAT(changes("{mode: local, steps: 2}", "{mode: local, steps: 3}"),
              ElementsAre("consistency.steps was 2 and is now 3"));
  EXPECT_THAT(changes("{mode: async, max_staleness: 1}", "sync"),
              testing::Contains(HasSubstr("consistency.mode was")));
}

}  // namespace
}  // namespace gradsum
