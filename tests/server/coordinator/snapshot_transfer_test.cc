#include "server/coordinator/snapshot_transfer.h"

#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "common/protocol/snapshot.h"
#include "tests/support/protos.h"

namespace gradsum::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr MemberId kSource = 1;
constexpr MemberId kFast = 2;
constexpr MemberId kSlow = 3;

class SnapshotTransferTest : public testing::Test {
 protected:
  SnapshotTransferTest() {
    for (const MemberId id : {kSource, kFast, kSlow}) members_.workers[id] = {};
    transfer_ = std::make_unique<SnapshotTransfer>(
        run_, members_, Proto<v1::SnapshotRequest>("transfer: 7"), kSource,
        std::vector{kFast, kSlow}, Proto<v1::HeldState>("id {number: 9}"));
    run_.out.Take();
  }

  absl::Status Send(const std::string& part) {
    return transfer_->OnPart(kSource, Proto<v1::SnapshotPart>("transfer: 7 ", part));
  }
  void FillWindow() {
    for (int i = 0; i < kSnapshotWindow; ++i) {
      ASSERT_TRUE(Send(i == 0 ? "header {}" : "data: 'x'").ok());
    }
    run_.out.Take();
  }
  void Take(MemberId id) { transfer_->OnTaken(id, Proto<v1::SnapshotTaken>("transfer: 7")); }

  // What has been sent since the last call.
  std::vector<std::string> Told() {
    std::vector<std::string> told;
    for (const Command& command : run_.out.Take()) {
      const auto& tell = std::get<TellWorker>(command);
      const v1::SnapshotPart& part = tell.message.snapshot_part();
      std::string what = tell.message.snapshot_taken().cancels() ? "cancel" : "taken";
      if (tell.message.has_snapshot_part()) what = part.has_end() ? "void" : "part";
      if (part.has_end() && part.end().code() == 0) {
        what = absl::StrCat("state ", part.state().id().number());
      }
      told.push_back(absl::StrCat(tell.worker, ": ", what));
    }
    return told;
  }

  RunState run_{{}, {}, std::nullopt};
  Membership members_{run_, {}, [](MemberId) {}};
  std::unique_ptr<SnapshotTransfer> transfer_;
};

TEST_F(SnapshotTransferTest, TheSourceKeepsPaceWithTheSlowestReceiver) {
  FillWindow();
  for (int i = 0; i < 2 * kSnapshotWindow; ++i) Take(kFast);
  EXPECT_THAT(Told(), IsEmpty());
  EXPECT_FALSE(members_.workers.at(kFast).owes_snapshot);
  EXPECT_TRUE(members_.workers.at(kSlow).owes_snapshot);
  // Or the watchdog would drop it for the slow one's silence.
  EXPECT_FALSE(members_.workers.at(kSource).owes_snapshot);
  EXPECT_TRUE(absl::IsOutOfRange(Send("data: 'x'")));

  Take(kSlow);
  EXPECT_THAT(Told(), ElementsAre("1: taken"));
  EXPECT_TRUE(Send("end {}").ok());
  EXPECT_THAT(Told(), ElementsAre("2: state 9", "3: state 9"));
  EXPECT_EQ(transfer_->outcome(), absl::OkStatus());
}

TEST_F(SnapshotTransferTest, GoesOnUntilTheLastReceiverIsGone) {
  FillWindow();
  Take(kFast);
  transfer_->OnGone(kSlow);
  EXPECT_THAT(Told(), ElementsAre("1: taken"));
  EXPECT_FALSE(transfer_->outcome());
  transfer_->OnGone(kFast);
  EXPECT_THAT(Told(), ElementsAre("1: cancel"));
  EXPECT_TRUE(transfer_->outcome());
}

TEST_F(SnapshotTransferTest, ALostSourceVoidsWhatItHasSent) {
  FillWindow();
  transfer_->OnGone(kSource);
  EXPECT_THAT(Told(), ElementsAre("2: void", "3: void"));
}

TEST_F(SnapshotTransferTest, ASourcesErrorIsTheOutcome) {
  EXPECT_TRUE(Send("end {code: 10 message: 'broken'}").ok());
  EXPECT_THAT(Told(), ElementsAre("2: void", "3: void"));
  EXPECT_EQ(transfer_->outcome(), absl::AbortedError("broken"));
}

TEST_F(SnapshotTransferTest, PassesOnOnlyItsOwnPartsInTurn) {
  EXPECT_TRUE(transfer_->OnPart(kSource, Proto<v1::SnapshotPart>("transfer: 6 header {}")).ok());
  EXPECT_TRUE(transfer_->OnPart(kFast, Proto<v1::SnapshotPart>("transfer: 7 header {}")).ok());
  EXPECT_TRUE(absl::IsOutOfRange(Send("data: 'x'")));
  EXPECT_THAT(Told(), IsEmpty());
  EXPECT_TRUE(Send("header {}").ok());
  EXPECT_TRUE(absl::IsOutOfRange(Send("header {}")));
  EXPECT_TRUE(absl::IsOutOfRange(Send("data: '" + std::string(kSnapshotPartBytes + 1, 'x') + "'")));
  EXPECT_THAT(Told(), ElementsAre("2: part", "3: part"));
}

}  // namespace
}  // namespace gradsum::test
