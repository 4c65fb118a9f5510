#include "tests/server/coordinator/coordinator_fixture.h"

namespace gradsum::test {
namespace {

using testing::HasSubstr;

class IdentityTest : public CoordinatorTest {
 protected:
  static std::string With(const std::string& code) {
    return absl::StrCat(kModel, "train {size: 10} sources {module: 'm' path: 'm.py' checksum: '",
                        code, "'}");
  }

  bool IsRefused(MemberId id) const { return Told(id).has_stop(); }
};

TEST_F(IdentityTest, TheFirstToLoadIsRefusedIfEnoughOthersAgree) {
  Create();
  Load(10, With("old"));
  Load(11, With("new"));
  EXPECT_FALSE(IsRefused(10) || IsRefused(11));
  Load(12, With("new"));
  EXPECT_THAT(Told(10).stop().message(), HasSubstr("module \"m\" differs"));
  EXPECT_FALSE(IsRefused(11) || IsRefused(12));
}

TEST_F(IdentityTest, OfTwoThatDifferTheOneInTheJobsOwnFolderStays) {
  Create("folder: '/job'", /*min_workers=*/2, {.own_host = "h"});
  Worker(10, "hello {protocol: ", kProtocolVersion, " host: 'h' devices: 'cpu 0' root: '/copy'}");
  Worker(10, "loaded {", With("old"), "}");
  Load(11, With("new"));
  Tick(15);
  EXPECT_TRUE(IsRefused(10));
  EXPECT_FALSE(IsRefused(11));
}

TEST_F(IdentityTest, AfterARollbackTheJobEndsOnlyIfNoWorkerHasItsCode) {
  for (const bool another_comes : {false, true}) {
    Create("", /*min_workers=*/1,
           {.earlier = Proto<v1::Description>(With("old")), .own_host = "h"});
    Load(10, With("new"));
    EXPECT_TRUE(IsRefused(10));
    if (another_comes) Load(11, With("old"));
    Tick(15);
    EXPECT_EQ(All<Termination>().empty(), another_comes);
  }
}

TEST_F(IdentityTest, AWorkerFromAnotherHostThatDiffersNeverEndsTheJob) {
  Create("", /*min_workers=*/1,
         {.own_source = [](const auto&) { return "new"; }, .own_host = "head"});
  Load(10, With("old"));
  EXPECT_THAT(Told(10).stop().message(), HasSubstr("its copy of m.py differs"));
  Tick(3600);
  EXPECT_TRUE(All<Termination>().empty());
}

}  // namespace
}  // namespace gradsum::test
