#include <csignal>

#include "common/base/fault_point.h"
#include "tests/server/checkpoint/file_size_limit.h"
#include "tests/server/checkpoint/store_fixture.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using test::FailsWith;
using test::IsOk;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr const char* kFiles[] = {"model.safetensors", "optimizer.safetensors", "manifest.json"};

class CheckpointFaultsTest : public test::StoreFixture {
 protected:
  void ExpectFallsBackBecauseOf(const std::string& file) {
    EXPECT_THAT(ExpectResumesFrom(1), AllOf(HasSubstr("step-00000002 is damaged"), HasSubstr(file),
                                            HasSubstr("falling back to step-00000001")));
  }

  void ExpectOnlyStepOneIsLeft() {
    EXPECT_THAT(Names(), ElementsAre("step-00000001"));
    EXPECT_EQ(ExpectResumesFrom(1), "");
  }
};

TEST_F(CheckpointFaultsTest, ARunWithNoFinishedCheckpointHasNone) {
  EXPECT_FALSE(store_.FindLatest().value().has_value());
  EXPECT_THAT(store_.SetAsideAfter(0), IsOk());
  EXPECT_FALSE(fs::exists(root_));
  Put("step-00000001.partial/model.safetensors.tmp", "half");
  EXPECT_FALSE(store_.FindLatest().value().has_value());
  EXPECT_THAT(store_.SetAsideAfter(0), IsOk());
  EXPECT_TRUE(Names().empty());
}

TEST_F(CheckpointFaultsTest, AFlippedBitInAnyByteFallsBack) {
  WriteSteps({1, 2});
  for (const std::string file : kFiles) {
    const std::string path = "step-00000002/" + file;
    const std::string whole = Read(path);
    for (size_t i = 0; i < whole.size() && !HasFailure(); ++i) {
      SCOPED_TRACE(absl::StrCat(file, " at ", i));
      std::string flipped = whole;
      flipped[i] ^= static_cast<char>(1 << (i % 8));
      Put(path, flipped);
      ExpectFallsBackBecauseOf(file);
    }
    Put(path, whole);
  }
  EXPECT_EQ(ExpectResumesFrom(2), "");
}

TEST_F(CheckpointFaultsTest, AChangedVersionDigitIsDamageAndNotANewerFormat) {
  WriteSteps({1, 2});
  std::string text = Read("step-00000002/manifest.json");
  text.at(text.find("\"format_version\": 1") + 18) = '3';
  Put("step-00000002/manifest.json", text);
  ExpectFallsBackBecauseOf("manifest.json");
}

TEST_F(CheckpointFaultsTest, ATruncatedGrownOrMissingFileFallsBack) {
  WriteSteps({1, 2});
  for (const std::string file : kFiles) {
    const std::string path = "step-00000002/" + file;
    const std::string whole = Read(path);
    for (const size_t size : {size_t{0}, whole.size() / 2, whole.size() - 1, whole.size() + 1}) {
      Put(path, (whole + " ").substr(0, size));
      ExpectFallsBackBecauseOf(file);
    }
    fs::remove(root_ / path);
    ExpectFallsBackBecauseOf(file);
    Put(path, whole);
  }
}

TEST_F(CheckpointFaultsTest, AFolderUnderAnotherStepsNameFallsBack) {
  WriteSteps({1});
  fs::copy(root_ / "step-00000001", root_ / "step-00000002");
  ExpectFallsBackBecauseOf("manifest is that of step 1");
}

TEST_F(CheckpointFaultsTest, AllDamagedIsAnErrorAndChangesNothing) {
  WriteSteps({1, 2});
  Put("step-00000001/manifest.json", "");
  Put("step-00000002/model.safetensors", "");
  EXPECT_THAT(store_.FindLatest(),
              AllOf(FailsWith(StatusCode::kInvalidArgument, "step-00000001 is damaged"),
                    FailsWith(StatusCode::kInvalidArgument, "step-00000002 is damaged")));
  EXPECT_THAT(Names(), ElementsAre("step-00000001", "step-00000002"));
}

TEST_F(CheckpointFaultsTest, DamagedOnesAreSetAsideAndNeitherCountNorGetLost) {
  SetKeep(2);
  WriteSteps({1});
  for (const char* damage : {"first", "second"}) {
    WriteSteps({2});
    Put("step-00000002/model.safetensors", damage);
    ASSERT_THAT(store_.SetAsideAfter(1), IsOk());
    EXPECT_EQ(ExpectResumesFrom(1), "");
  }
  WriteSteps({3});
  EXPECT_THAT(Names(), ElementsAre("step-00000001", "step-00000002.2.damaged",
                                   "step-00000002.damaged", "step-00000003"));
  EXPECT_EQ(Read("step-00000002.damaged/model.safetensors"), "first");
}

TEST_F(CheckpointFaultsTest, TheSameStepAgainReplacesOnlyTheManifestUnlessItIsDamaged) {
  WriteSteps({1});
  checkpoint_.mutable_position()->set_skips_in_a_row(7);
  ASSERT_THAT(Write(1, Sharded(), [](int64_t) { return absl::InternalError("asked"); }), IsOk());
  EXPECT_THAT(Read("step-00000001/manifest.json"), HasSubstr("\"skips_in_a_row\": 7"));
  ExpectOnlyStepOneIsLeft();

  Put("step-00000001/optimizer.safetensors", "");
  WriteSteps({1});
  EXPECT_EQ(ExpectResumesFrom(1), "");
}

TEST_F(CheckpointFaultsTest, AFullDiskAtAnyPointLeavesTheLastWholeOneUnpruned) {
  SetKeep(1);
  WriteSteps({1});
  const size_t largest = Read("step-00000001/manifest.json").size();
  // So the limit is met in each file in turn.
  ASSERT_GT(largest, Read("step-00000001/optimizer.safetensors").size() + 50);
  for (size_t room = 0; room < largest; room += 50) {
    const absl::Status status = [&] {
      const test::FileSizeLimit limit(room);
      return Write(2).status();
    }();
    EXPECT_THAT(std::string(status.message()), HasSubstr("File too large")) << room;
    EXPECT_FALSE(absl::IsInvalidArgument(status));
    ExpectOnlyStepOneIsLeft();
  }
}

TEST_F(CheckpointFaultsTest, TooLittleRoomIsFoundBeforeAnyChunkIsRead) {
  WriteSteps({1});
  ShardedState huge = Sharded();
  huge.partition.mutable_schema()->mutable_parameters(2)->set_shape(0, 9'000'000'000'000);
  huge.array_names.resize(1000, "array");
  EXPECT_THAT(Write(2, huge, [](int64_t) { return absl::InternalError("asked"); }),
              FailsWith(StatusCode::kResourceExhausted, "MiB free"));
  ExpectOnlyStepOneIsLeft();
}

TEST_F(CheckpointFaultsTest, AFailingOrMalformedSourceLeavesNothingAndIsNotTheUsersFault) {
  SetKeep(1);
  WriteSteps({1});
  const std::vector<v1::ChunkState> chunks = test::ChunksAt(2, Sharded());
  const auto write_with = [&](const absl::StatusOr<v1::ChunkState>& second) {
    const absl::Status status = Write(2, Sharded(), [&](int64_t chunk) {
                                  return chunk == 1 ? second : chunks[chunk];
                                }).status();
    ExpectOnlyStepOneIsLeft();
    return status;
  };
  EXPECT_THAT(write_with(absl::UnavailableError("x")), FailsWith(StatusCode::kUnavailable, "x"));
  EXPECT_THAT(write_with(absl::InvalidArgumentError("x")), FailsWith(StatusCode::kInternal, "x"));
  std::vector<v1::ChunkState> bad(3, chunks[1]);
  bad[0].mutable_values()->pop_back();
  bad[1].add_steps(1);
  bad[2].set_steps(0, 1);
  EXPECT_THAT(write_with(bad[0]), FailsWith(StatusCode::kDataLoss, "wrong size"));
  EXPECT_THAT(write_with(bad[1]), FailsWith(StatusCode::kDataLoss, "wrong size"));
  EXPECT_THAT(write_with(bad[2]), FailsWith(StatusCode::kDataLoss, "different step counts"));
}

class CheckpointKillDeathTest : public test::StoreFixture,
                                public testing::WithParamInterface<std::string> {
 protected:
  void WriteUntilKilled(int64_t step) {
    fault_hook = [](const char* name) {
      if (name == GetParam()) std::raise(SIGKILL);
    };
    Write(step).IgnoreError();
  }
};

TEST_P(CheckpointKillDeathTest, LeavesAFolderToResumeFrom) {
  SetKeep(1);
  SetBest(1);
  WriteSteps({1});
  SetBest(2);
  EXPECT_EXIT(WriteUntilKilled(2), testing::KilledBySignal(SIGKILL), "");

  const int64_t step = GetParam() == "checkpoint_prune" ? 2 : 1;
  const std::string name = absl::StrCat("step-0000000", step);
  EXPECT_EQ(ExpectResumesFrom(step),
            step == 2
                ? ""
                : "warning: " + root_.string() +
                      "/step-00000002.partial is half written; falling back to " + name + "\n");
  ASSERT_THAT(store_.SetAsideAfter(step), IsOk());
  EXPECT_THAT(Names(), ElementsAre("best", name));
  EXPECT_EQ(fs::read_symlink(root_ / "best"), name);
  WriteSteps({2, 3});
  EXPECT_EQ(ExpectResumesFrom(3), "");
}

INSTANTIATE_TEST_SUITE_P(At, CheckpointKillDeathTest,
                         testing::Values("checkpoint_tensors", "checkpoint_manifest",
                                         "checkpoint_rename", "checkpoint_prune"),
                         [](const auto& point) { return point.param; });

}  // namespace
}  // namespace gradsum
