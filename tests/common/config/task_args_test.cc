#include "common/config/task_args.h"

#include "common/base/input_error.h"
#include "tests/common/config/job_fixture.h"

namespace gradsum {
namespace {

using ::testing::ElementsAre;

class TaskArgsTest : public test::JobFixture {
 protected:
  TaskArgs Args(const std::string& yaml) const {
    return TaskArgs(Load(test::kMinimalJob + "args: " + yaml));
  }

  static auto Refuses(const std::string& start) {
    return testing::ThrowsMessage<InputError>(testing::StartsWith(start));
  }
};

TEST_F(TaskArgsTest, ReadsEachType) {
  const TaskArgs args = Args("{b: true, i: 1e3, d: 2, s: cnn, l: [64, 32]}");
  EXPECT_TRUE(args.Bool("b"));
  EXPECT_EQ(args.Int("i"), 1000);
  EXPECT_EQ(args.Double("d"), 2);
  EXPECT_EQ(args.Choice("s", {"mlp", "cnn"}), "cnn");
  EXPECT_THAT(args.Ints("l"), ElementsAre(64, 32));
}

TEST_F(TaskArgsTest, MissingAndNullKeysTakeTheFallback) {
  const TaskArgs args = Args("{width: ~}");
  EXPECT_FALSE(args.Has("width"));
  EXPECT_EQ(args.Int("width", 7), 7);
  EXPECT_EQ(args.String("name", "x"), "x");
  EXPECT_THAT([&] { args.Int("depth"); }, Refuses("job.yaml:5: args.depth is required"));
}

TEST_F(TaskArgsTest, ErrorsGiveTheKeysLine) {
  const TaskArgs args = Args("\n  modle: cnm\n  width: 1.5\n  big: 9223372036854775808\n  l: [a]");
  EXPECT_THAT([&] { args.Allow({"model", "width", "big", "l"}); },
              Refuses(R"(job.yaml:6: unknown key "modle" in args; did you mean "model"?)"));
  EXPECT_THAT([&] { args.Choice("modle", {"mlp", "cnn"}); },
              Refuses(R"(job.yaml:6: args.modle can't be "cnm"; did you mean "cnn"?)"));
  EXPECT_THAT([&] { args.Double("modle"); }, Refuses("job.yaml:6: args.modle must be a number"));
  EXPECT_THAT([&] { args.Int("width"); }, Refuses("job.yaml:7: args.width must be"));
  EXPECT_THAT([&] { args.Int("big"); }, Refuses("job.yaml:8: args.big must be"));
  EXPECT_THAT([&] { args.Ints("l"); }, Refuses("job.yaml:9: args.l must be a list of whole"));
}

TEST_F(TaskArgsTest, PathsAreRelativeToTheJobOrHome) {
  v1::Job job = Load(test::kMinimalJob + "args: {a: mes données, b: ~/data, c: /data, d: ~x}");
  job.set_folder("/jobs");
  const TaskArgs args(job);
  EXPECT_EQ(args.Path("a"), "/jobs/mes données");
  EXPECT_EQ(args.Path("b"), folder() / "data");
  EXPECT_EQ(args.Path("c"), "/data");
  EXPECT_EQ(args.Path("d"), "/jobs/~x");
}

TEST_F(TaskArgsTest, FolderNamedLikeANumberKeepsItsSpellingEvenOnceSaved) {
  for (const std::string name : {"2024", "007", "2024_01_15", "1.10", "1e3", "no"}) {
    const v1::Job job = Load(test::kMinimalJob, {"args.data=" + name});
    EXPECT_EQ(TaskArgs(job).Path("data"), folder() / name);
    EXPECT_EQ(TaskArgs(Load(JobToYaml(job))).String("data"), name);
  }
}

}  // namespace
}  // namespace gradsum
