#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "worker/classify/views.h"

namespace gradsum {
namespace {

using ::testing::ElementsAre;

constexpr Box kWhole = {.size = {5, 7}};

// Renders a 5 x 7 image and returns its green. The expected values are from Pillow's resize.
std::vector<int> Green(const View& view) {
  RgbImage image = RgbImage::Black(kWhole.size);
  for (int i = 0; i < 35; ++i) image.pixels[3 * i + 1] = 7 * i * i % 256;
  const RgbImage result = Render(image, view);
  std::vector<int> green;
  for (size_t i = 1; i < result.pixels.size(); i += 3) green.push_back(result.pixels[i]);
  return green;
}

TEST(ResizeTest, AveragesWhenShrinking) {
  EXPECT_THAT(Green({.source = kWhole, .scaled = {2, 3}, .window = {.size = {2, 3}}}),
              ElementsAre(68, 120, 191, 99, 123, 163));
}

TEST(ResizeTest, InterpolatesWhenGrowingAndKeepsOnlyTheWindow) {
  EXPECT_THAT(
      Green({.source = kWhole, .scaled = {2, 9}, .window = {.top = 1, .left = 4, .size = {1, 5}}}),
      ElementsAre(162, 85, 126, 187, 209));
}

TEST(ResizeTest, SeesNothingOutsideTheSourceBox) {
  EXPECT_THAT(Green({.source = {.top = 1, .left = 2, .size = {3, 4}},
                     .scaled = {2, 2},
                     .window = {.size = {2, 2}}}),
              ElementsAre(121, 186, 134, 140));
}

TEST(ResizeTest, MirrorsEachRow) {
  EXPECT_THAT(
      Green({.source = kWhole, .scaled = {2, 3}, .window = {.size = {2, 3}}, .mirrored = true}),
      ElementsAre(191, 120, 68, 163, 123, 99));
}

}  // namespace
}  // namespace gradsum
