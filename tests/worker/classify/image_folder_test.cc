#include "worker/classify/image_folder.h"

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/base/input_error.h"
#include "tests/support/scratch_dir.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;
using ::testing::ThrowsMessage;

std::vector<std::pair<std::string, int64_t>> PathsAndLabels(const std::optional<ImageList>& list) {
  std::vector<std::pair<std::string, int64_t>> pairs;
  if (!list) return pairs;
  for (const ListedImage& image : list->images) pairs.emplace_back(image.path, image.label);
  return pairs;
}

class ImageFolderTest : public ::testing::Test {
 protected:
  void Touch(const std::vector<std::string>& names) {
    for (const std::string& name : names) dir_.Write(name, "");
  }

  ImageFolder List() { return ListImageFolder(dir_.path()); }

  void ExpectRefused(const std::string& message) {
    EXPECT_THAT([&] { List(); }, ThrowsMessage<InputError>(HasSubstr(message)));
  }

  test::ScratchDir dir_;
};

TEST_F(ImageFolderTest, SortsAsTorchvisionDoes) {
  Touch({"train/ant/z.png", "train/ant/a/b/1.png", "train/ant/a-b/1.png", "train/ant/a/2.png",
         "train/Bee/9.jpg", "train/Bee/10.jpg"});
  const ImageFolder data = List();
  EXPECT_THAT(data.classes, ElementsAre("Bee", "ant"));
  EXPECT_THAT(
      PathsAndLabels(data.train),
      ElementsAre(Pair("Bee/10.jpg", 0), Pair("Bee/9.jpg", 0), Pair("ant/z.png", 1),
                  Pair("ant/a/2.png", 1), Pair("ant/a-b/1.png", 1), Pair("ant/a/b/1.png", 1)));
  EXPECT_FALSE(data.eval.has_value());
}

TEST_F(ImageFolderTest, TakesExtensionsInAnyCase) {
  Touch({"train/a/1.JPG", "train/a/2.JPEG", "train/a/3.Png"});
  EXPECT_EQ(List().train.images.size(), 3);
}

TEST_F(ImageFolderTest, PassesOverHiddenAndUnrelatedFiles) {
  Touch({"train/.DS_Store", "train/.ipynb_checkpoints/1.jpg", "train/labels.csv", "train/a/a.jpg",
         "train/a/._a.jpg", "train/a/.DS_Store", "train/a/.ipynb_checkpoints/a-checkpoint.jpg",
         "train/a/Thumbs.db"});
  const ImageFolder data = List();
  EXPECT_THAT(data.classes, ElementsAre("a"));
  EXPECT_THAT(PathsAndLabels(data.train), ElementsAre(Pair("a/a.jpg", 0)));
}

TEST_F(ImageFolderTest, MapsEvaluationClassesByName) {
  Touch({"train/a/1.png", "train/b/1.png", "train/c/1.png", "val/a/1.png", "val/c/1.png"});
  EXPECT_THAT(PathsAndLabels(List().eval), ElementsAre(Pair("a/1.png", 0), Pair("c/1.png", 2)));
}

TEST_F(ImageFolderTest, FollowsLinksAndKeepsTheirNames) {
  Touch({"store/1.png", "train/a/1.png"});
  fs::create_symlink("../store", dir_.path() / "train/b");
  fs::create_symlink("../../store", dir_.path() / "train/a/more");
  EXPECT_THAT(PathsAndLabels(List().train),
              ElementsAre(Pair("a/1.png", 0), Pair("a/more/1.png", 0), Pair("b/1.png", 1)));
}

TEST_F(ImageFolderTest, RefusesALinkToNothing) {
  Touch({"train/a/1.png"});
  fs::create_symlink("gone", dir_.path() / "train/a/2.png");
  ExpectRefused("train/a/2.png: cannot read: No such file");
}

TEST_F(ImageFolderTest, RefusesALoopOfLinks) {
  Touch({"train/a/1.png"});
  fs::create_symlink(".", dir_.path() / "train/a/loop");
  ExpectRefused("cannot read: Too many levels of symbolic links");
}

TEST_F(ImageFolderTest, RefusesImagesWithoutClassFolders) {
  Touch({"train/a/1.png", "val/1.png"});
  ExpectRefused("val: found no class folders");
}

TEST_F(ImageFolderTest, RefusesAClassOrSplitWithoutImages) {
  Touch({"train/a/1.png", "val/a/notes.txt"});
  ExpectRefused("val: its class folders have no images (.bmp .jpeg");
  Touch({"train/b/notes.txt"});
  ExpectRefused("train/b: this class has no images (.bmp .jpeg");
}

TEST_F(ImageFolderTest, RefusesAnEvaluationClassThatTrainingLacks) {
  Touch({"train/a/1.png", "val/b/1.png"});
  ExpectRefused("val/b: train/ has no class of this name");
}

TEST_F(ImageFolderTest, TakesTorchvisionsExtensionsAndNoOthers) {
  Touch({"train/a/1.bmp", "train/a/2.pgm", "train/a/3.ppm", "train/a/4.tif", "train/a/5.tiff",
         "train/a/6.webp", "train/a/7.gif"});
  const ImageList list = List().train;
  ASSERT_EQ(list.images.size(), 6);
  EXPECT_EQ(list.images.back().path, "a/6.webp");
}

TEST_F(ImageFolderTest, TheHashFollowsRelativePathsAndSizes) {
  const auto hash = [&](const fs::path& root, const std::string& name, const std::string& bytes) {
    dir_.Write(root / "train" / name, bytes);
    return HashListing(ListImageFolder(dir_.path() / root).train);
  };
  const uint64_t original = hash("original", "a/1.png", "123");
  EXPECT_EQ(hash("moved", "a/1.png", "123"), original);
  EXPECT_NE(hash("renamed", "a/2.png", "123"), original);
  EXPECT_NE(hash("longer", "a/1.png", "1234"), original);
}

}  // namespace
}  // namespace gradsum
