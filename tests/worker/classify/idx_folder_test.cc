#include "worker/classify/idx_folder.h"

#include <set>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/base/input_error.h"
#include "tests/support/scratch_dir.h"
#include "tests/worker/classify/idx_bytes.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;
using test::Gzipped;
using test::IdxBytes;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Optional;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

constexpr char kTrainImages[] = "train-images-idx3-ubyte";
constexpr char kTrainLabels[] = "train-labels-idx1-ubyte";
constexpr char kEvalImages[] = "t10k-images-idx3-ubyte";
constexpr char kEvalLabels[] = "t10k-labels-idx1-ubyte";

// Starts with a sound folder.
class IdxFolderTest : public ::testing::Test {
 protected:
  IdxFolderTest() {
    dir_.Write(kTrainImages, images_);
    dir_.Write(kTrainLabels, labels_);
    dir_.Write(kEvalImages, IdxBytes({1, 1, 3}, {7, 8, 9}));
    dir_.Write(kEvalLabels, IdxBytes({1}, {4}));
  }

  void ExpectRefused(const std::string& file, const std::string& cause) {
    EXPECT_THAT([&] { ReadIdxFolder(dir_.path()); },
                ThrowsMessage<InputError>(
                    AllOf(StartsWith((dir_.path() / file).string() + ": "), HasSubstr(cause))));
  }

  test::ScratchDir dir_;
  const std::string images_ = IdxBytes({2, 1, 3}, {1, 2, 3, 4, 5, 6});
  const std::string labels_ = IdxBytes({2}, {4, 0});
};

TEST_F(IdxFolderTest, ReadsBothSplits) {
  const IdxFolder data = ReadIdxFolder(dir_.path());
  EXPECT_EQ(data.train.shape, (ImageShape{.height = 1, .width = 3, .channels = 1}));
  EXPECT_THAT(data.train.pixels, ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THAT(data.train.labels, ElementsAre(4, 0));
  EXPECT_THAT(data.eval, Optional(Field(&LabelledImages::pixels, ElementsAre(7, 8, 9))));
}

TEST_F(IdxFolderTest, FindsOtherSpellingsAndTorchvisionsRawFolder) {
  dir_.Write("mes données/raw/train-images.idx3-ubyte", images_);
  dir_.Write("mes données/raw/train-labels-idx1-ubyte.gz", Gzipped(labels_));
  // Some archives unpack each file into a folder of the same name.
  fs::create_directory(dir_.path() / "mes données/raw" / kTrainImages);
  EXPECT_THAT(ReadIdxFolder(dir_.path() / "mes données").train.labels, ElementsAre(4, 0));
}

TEST_F(IdxFolderTest, EvaluationIsOptionalButHalfAPairIsRefused) {
  fs::remove(dir_.path() / kEvalLabels);
  ExpectRefused(kEvalLabels, "missing");
  fs::remove(dir_.path() / kEvalImages);
  EXPECT_FALSE(ReadIdxFolder(dir_.path()).eval.has_value());
  fs::remove(dir_.path() / kTrainImages);
  ExpectRefused(kTrainImages, "missing");
}

TEST_F(IdxFolderTest, DanglingLinksDoNotTurnEvaluationOff) {
  for (const char* name : {kEvalImages, kEvalLabels}) {
    fs::remove(dir_.path() / name);
    fs::create_symlink("unmounted", dir_.path() / name);
  }
  ExpectRefused(kEvalImages, "No such file");
}

TEST_F(IdxFolderTest, SaysWhatIsWrongWithTheFolder) {
  EXPECT_THAT([&] { ReadIdxFolder(dir_.path() / "absent"); },
              ThrowsMessage<InputError>(HasSubstr("absent: cannot open the data folder: No such")));
  EXPECT_THAT([&] { ReadIdxFolder(dir_.path() / kTrainImages); },
              ThrowsMessage<InputError>(HasSubstr("it is a file")));
  fs::create_directory(dir_.path() / "empty");
  EXPECT_THAT([&] { ReadIdxFolder(dir_.path() / "empty"); },
              ThrowsMessage<InputError>(HasSubstr("empty: found no train-images-idx3-ubyte")));
}

TEST_F(IdxFolderTest, RefusesSwappedFiles) {
  dir_.Write(kTrainLabels, images_);
  ExpectRefused(kTrainLabels, "swapped");
  dir_.Write(kTrainImages, labels_);
  ExpectRefused(kTrainImages, "swapped");
}

TEST_F(IdxFolderTest, RefusesUnequalCounts) {
  dir_.Write(kTrainLabels, IdxBytes({3}, {4, 0, 1}));
  ExpectRefused(kTrainLabels,
                "3 labels, but " + (dir_.path() / kTrainImages).string() + " holds 2");
}

TEST_F(IdxFolderTest, RefusesEvaluationImagesOfAnotherShape) {
  dir_.Write(kEvalImages, IdxBytes({1, 1, 1, 3}, {7, 8, 9}));
  ExpectRefused(kEvalImages, "are 1 x 1 x 3, but the training images are 1 x 3 x 1");
}

TEST_F(IdxFolderTest, RefusesAnEvaluationLabelBeyondTheTrainingClasses) {
  dir_.Write(kEvalLabels, IdxBytes({1}, {5}));
  ExpectRefused(kEvalLabels, "sample 0 has the label 5, but the training labels end at 4");
}

TEST(LabelledImagesTest, MeasuresThePopulationMeanAndDeviation) {
  const PixelStatistics pixels = MeasurePixels({.pixels = {2, 4, 4, 4, 5, 5, 7, 9}});
  EXPECT_DOUBLE_EQ(pixels.mean, 5);
  EXPECT_DOUBLE_EQ(pixels.deviation, 2);
}

TEST(LabelledImagesTest, EqualPixelsDoNotDivideByZero) {
  EXPECT_EQ(MeasurePixels({.pixels = {255, 255, 255}}).deviation, 1);
}

TEST(LabelledImagesTest, ClassesRunToTheHighestLabel) {
  EXPECT_EQ(ClassCount({.labels = {3, 255, 1}}), 256);
}

TEST(LabelledImagesTest, TheHashCoversShapePixelsAndLabels) {
  const std::set<uint64_t> hashes = {
      HashContents({.shape = {1, 2}, .pixels = {1, 2}, .labels = {0}}),
      HashContents({.shape = {2, 1}, .pixels = {1, 2}, .labels = {0}}),
      HashContents({.shape = {1, 2}, .pixels = {1, 3}, .labels = {0}}),
      HashContents({.shape = {1, 2}, .pixels = {1, 2}, .labels = {1}})};
  EXPECT_EQ(hashes.size(), 4);
}

}  // namespace
}  // namespace gradsum
