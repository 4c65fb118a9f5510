#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include "tests/common/config/job_fixture.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::FailsWith;
using test::kMinimalJob;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using YamlFormsTest = test::JobFixture;

TEST_F(YamlFormsTest, ReadsFilesAsEditorsAndScriptsSaveThem) {
  const std::string expected = Settings(Load(kMinimalJob));
  const std::string windows = "\xef\xbb\xbf" + absl::StrReplaceAll(kMinimalJob, {{"\n", "\r\n"}});
  const std::string json =
      "{\n\t\"task\":\"t\",\n\t\"batch_size\":8,\n\t\"epochs\":2.0,\n\t\"optimizer\":\"sgd\"\n}";
  for (const std::string& text : {windows, json, "---\n" + kMinimalJob + "# end\n...\n"}) {
    EXPECT_EQ(Settings(Load(text)), expected) << text;
  }
  EXPECT_THAT(Error(windows + "seed: x\r\n"), StartsWith("job.yaml:5: "));
}

TEST_F(YamlFormsTest, ReadsNumbersAsPeopleWriteThem) {
  for (const char* text : {"1000", "1e3", "1_000", "01000", "+1000", "1000.0", "'1000'", "0x3e8"}) {
    EXPECT_EQ(Load(kMinimalJob + "seed: " + text).seed(), 1000) << text;
  }
  EXPECT_EQ(Load(kMinimalJob + "seed: 9007199254740993").seed(), 9007199254740993);
  for (const char* text : {"1e-3", "1E-03", ".001", "0.001", "1.e-3"}) {
    EXPECT_EQ(Load(kMinimalJob + "clip_grad_norm: " + text).clip_grad_norm(), 0.001) << text;
  }
}

TEST_F(YamlFormsTest, ExpandsAnchorsAndMerges) {
  const v1::Job job = Load(kMinimalJob + R"(args:
  a: &a {x: 1, y: 2}
  b: {x: 3, <<: [*a, {y: 4, z: 5}]}
  c: *a
)",
                           {"args.c.x=6"});
  EXPECT_EQ(job.args_json(), R"({"a":{"x":1,"y":2},"b":{"x":3,"y":2,"z":5},"c":{"x":6,"y":2}})");
}

TEST_F(YamlFormsTest, RefusesMistakesWithTheirLineAndCause) {
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {"epochs: 3", "duplicate key \"epochs\"; it is also set at job.yaml:3"},
      {"---\nseed: 1", "second YAML document"},
      {"\tseed: 1", "tabs"},
      {"seed:\u00a01", "no-break space"},
      {"args: {match: *.bias}", "in quotes"},
      {"args: {data: \"/data\nseed: 1\n", "never closed"},
      {"args: {a: 1\n", "closing `}`"},
      {"args: {data: \"C:\\Users\"}", "single quotes"},
      {"args: {data: caf\xe9}", "not UTF-8"},
      {"args: !include other.yaml", "unknown YAML tag"},
      {"args: &a {b: *a}", "contain itself"},
      {"args: [1]", "must be a map"},
      {"clip_grad_norm: 0,001", "without commas"},
      {"schedule: {name: cosine, end_factor: 0,001}", "\"0,001\" without commas"},
      {"schedule: {name:cosine}", "space after the colon"},
      {"clip_grad_norm: .inf", "finite"},
      {"clip_grad_norm: nan", "must be a number"},
      {"args: {a: [.nan]}", "args.a.0 must be finite"},
      {"args: {a: 1e999}", "finite"},
      {"args: {a: 18446744073709551616}", "64 bits"},
      {"seed: 18446744073709551616", "at most 18446744073709551615"},
      {"seed: 1e30", "at most"},
      {"seed: -1", "at least 0"},
      {"seed: 1.5", "whole number"},
      {"seed: 10.000", "without a point"},
      {"shuffle: maybe", "true or false"}};
  for (const auto& [text, cause] : mistakes) {
    EXPECT_THAT(Error(kMinimalJob + text), AllOf(StartsWith("job.yaml:5: "), HasSubstr(cause)));
  }
}

TEST_F(YamlFormsTest, NamesACommentInJsonOnItsLine) {
  const std::string start = "{\"task\": \"t\\\"//\", \"batch_size\": 8,\n\"optimizer\": \"sgd\",\n";
  for (const char* line :
       {"// why\n\"epochs\": 2", "\"epochs\": 2 // it's \"few", "/* a\nb */ \"epochs\": 2",
        R"("epochs": /* few */ 2)",
        "\"epochs\": 2, \"args\": {\"a\": [true,], \"b\": -1e3// valid YAML\n}"}) {
    EXPECT_THAT(Error(start + line + "\n}\n"),
                AllOf(StartsWith("job.yaml:3: "), HasSubstr("`//` or `/* */` comments")));
  }
  EXPECT_THAT(Error("// job\n" + start), AllOf(StartsWith("job.yaml:1: "), HasSubstr("comments")));
  EXPECT_EQ(Load(start + "\"epochs\": 2 # as the error advises, not // so\n}").epochs(), 2);
}

TEST_F(YamlFormsTest, KeepsSlashesInText) {
  const std::string expected = R"({"glob":"./*.png","url":"s3://a//b"})";
  const std::string json = R"({"task": "t", "batch_size": 8, "epochs": 2, "optimizer": "sgd", )";
  for (const std::string& text : {absl::StrCat(json, "\"args\": ", expected, "}"),
                                  json + R"("args": {"url": s3://a//b, "glob": ./*.png}})",
                                  kMinimalJob + "args:\n  url: s3://a//b\n  glob: ./*.png\n"}) {
    EXPECT_EQ(Load(text).args_json(), expected) << text;
  }
  EXPECT_EQ(Load("\"init\": //host/w.pt\n" + kMinimalJob).init(), "//host/w.pt");
}

TEST_F(YamlFormsTest, RefusesWhatIsNotAJobFile) {
  EXPECT_THAT(Error(""), StartsWith("job.yaml: the job file is empty"));
  EXPECT_THAT(Error("# nothing\n"), StartsWith("job.yaml: the job file is empty"));
  EXPECT_THAT(Error("- task: t\n"), HasSubstr("must be a map"));
  EXPECT_THAT(Error(kMinimalJob + std::string(1024 * 1024, '#')), HasSubstr("over 1 MiB"));
  constexpr auto kBadInput = absl::StatusCode::kInvalidArgument;
  EXPECT_THAT(LoadJob("absent.yaml", {}),
              FailsWith(kBadInput, "absent.yaml: can't read the job file: No such file"));
  EXPECT_THAT(LoadJob(folder(), {}), FailsWith(kBadInput, "Is a directory"));
}

TEST_F(YamlFormsTest, StopsAtAliasBombsAndDeepNesting) {
  std::string bomb = "args:\n  a0: &a0 x\n";
  for (int i = 1; i < 30; ++i) {
    absl::StrAppend(&bomb, "  a", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, "]\n");
  }
  EXPECT_THAT(Error(kMinimalJob + bomb), HasSubstr("too many values"));
  EXPECT_THAT(Error(kMinimalJob + "args: " + std::string(100000, '[')), HasSubstr("levels deep"));
}

TEST_F(YamlFormsTest, FindsTheFileUnderHomeAndOddFolders) {
  Write("mes données/job é.yaml", kMinimalJob);
  const absl::StatusOr<v1::Job> job = LoadJob("~/mes données/job é.yaml", {});
  ASSERT_THAT(job, test::IsOk());
  EXPECT_EQ(job->folder(), (folder() / "mes données").string());
}

TEST_F(YamlFormsTest, JobFromAPathThatIsNotUtf8CanBeSentAndSaved) {
  Write("caf\xe9/job.yaml", kMinimalJob);
  const absl::StatusOr<v1::Job> job = LoadJob("caf\xe9/job.yaml", {});
  ASSERT_THAT(job, test::IsOk());
  EXPECT_TRUE(v1::Job().ParseFromString(job->SerializeAsString()));
  EXPECT_EQ(Settings(Load(JobToYaml(*job))), Settings(*job));
}

}  // namespace
}  // namespace gradsum
