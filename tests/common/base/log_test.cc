#include "common/base/log.h"

#include <gtest/gtest.h>

namespace gradsum {
namespace {

TEST(Log, UsersTextCannotDriveTheTerminalOrPassForAnotherMessage) {
  testing::internal::CaptureStderr();
  LogWarning("café \x1b[2J\nerror: forged");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "warning: café \\x1b[2J\n  error: forged\n");
}

TEST(Log, AControlCharacterBeyondAsciiIsEscapedToo) {
  EXPECT_EQ(Printable("\u009b2J \u00a0"), "\\u009b2J \u00a0");
}

TEST(ReportExit, TellsAUsersMistakeFromAFailure) {
  EXPECT_EQ(ReportExit(absl::OkStatus()), 0);
  EXPECT_EQ(ReportExit(absl::UnavailableError("lost")), 1);
  EXPECT_EQ(ReportExit(absl::InvalidArgumentError("typo")), 2);
}

}  // namespace
}  // namespace gradsum
