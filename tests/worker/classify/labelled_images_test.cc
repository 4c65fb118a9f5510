#include "worker/classify/labelled_images.h"

#include <set>

#include <gtest/gtest.h>

namespace gradsum {
namespace {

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
