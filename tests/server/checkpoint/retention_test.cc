#include "tests/server/checkpoint/store_fixture.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;
using test::IsOk;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class RetentionTest : public test::StoreFixture {
 protected:
  RetentionTest() { SetKeep(1); }

  fs::path Best() const { return fs::read_symlink(root_ / "best"); }
};

TEST_F(RetentionTest, KeepsTheLatestByStepRatherThanByName) {
  SetKeep(2);
  WriteSteps({0, 9, 99'999'999, 100'000'000});
  EXPECT_THAT(Names(), ElementsAre("step-100000000", "step-99999999"));
  ExpectResumesFrom(100'000'000);
}

TEST_F(RetentionTest, TheBestSurvivesUntilABetterOneIsWritten) {
  SetBest(2);
  WriteSteps({2, 3, 4});
  EXPECT_THAT(Names(), ElementsAre("best", "step-00000002", "step-00000004"));
  EXPECT_EQ(Best(), "step-00000002");
  // Step 5's write failed, say.
  SetBest(5);
  WriteSteps({6});
  EXPECT_THAT(Names(), ElementsAre("best", "step-00000002", "step-00000006"));
  // The evaluation of a step can come after its checkpoint.
  SetBest(6);
  WriteSteps({6});
  EXPECT_THAT(Names(), ElementsAre("best", "step-00000006"));
  EXPECT_EQ(Best(), "step-00000006");
}

TEST_F(RetentionTest, FallingBackTakesTheLinkBackToo) {
  SetKeep(3);
  WriteSteps({1});
  for (const int64_t step : {2, 3}) {
    SetBest(step);
    WriteSteps({step});
  }
  ASSERT_THAT(store_.SetAsideAfter(2), IsOk());
  EXPECT_EQ(Best(), "step-00000002");
  ASSERT_THAT(store_.SetAsideAfter(1), IsOk());
  EXPECT_FALSE(fs::is_symlink(root_ / "best"));
}

TEST_F(RetentionTest, ALaterDamagedFolderNeverDisplacesTheOnlyWholeOne) {
  Put("step-00000009/manifest.json", "damaged");
  WriteSteps({1, 2});
  EXPECT_THAT(Names(), ElementsAre("step-00000002", "step-00000009"));
}

TEST_F(RetentionTest, WhatUsersLeaveIsIgnoredAndNeverDeleted) {
  WriteSteps({1});
  const std::vector<std::string> strays = {".DS_Store",
                                           "step-00000500 copy/manifest.json",
                                           "step-00000500.partial copy/manifest.json",
                                           "step-7/manifest.json",
                                           "step--0000001/manifest.json",
                                           "00000007/manifest.json",
                                           "step-00000008"};
  for (const std::string& name : strays) Put(name, "mine");
  Put("step-00000001/notes.txt", "mine");
  EXPECT_EQ(ExpectResumesFrom(1), "");
  ASSERT_THAT(store_.SetAsideAfter(1), IsOk());
  WriteSteps({600, 601});
  for (const std::string& name : strays) EXPECT_EQ(Read(name), "mine") << name;
  EXPECT_THAT(Names("step-00000001.pruned"), ElementsAre("notes.txt"));
}

TEST_F(RetentionTest, ALinkToACheckpointElsewhereIsReadButNotPruned) {
  WriteSteps({1});
  fs::rename(root_ / "step-00000001", scratch_.path() / "elsewhere");
  fs::create_directory_symlink("../elsewhere", root_ / "step-00000001");
  ExpectResumesFrom(1);
  WriteSteps({2});
  EXPECT_EQ(Names("step-00000001").size(), 3);
}

TEST_F(RetentionTest, AUsersOwnBestIsLeftAloneAndTheBestStepStillStays) {
  Put("best", "mine");
  SetBest(1);
  testing::internal::CaptureStderr();
  WriteSteps({1, 2});
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("best is in the way"));
  EXPECT_EQ(Read("best"), "mine");
  EXPECT_THAT(Names(), ElementsAre("best", "step-00000001", "step-00000002"));
}

}  // namespace
}  // namespace gradsum
