#include "worker/classify/views.h"

#include <gtest/gtest.h>

namespace gradsum {
namespace {

TEST(ViewsTest, TheCentreViewIsImageNetsResizeAndCrop) {
  // 58.5 rounds to even.
  EXPECT_EQ(CentreView({375, 500}, 224),
            (View{.source = {.size = {375, 500}},
                  .scaled = {256, 341},
                  .window = {.top = 16, .left = 58, .size = {224, 224}}}));
}

TEST(ViewsTest, RandomBoxesLieWithinAnyImage) {
  for (const Dimensions image : {Dimensions{1, 1}, {1, 900}, {900, 2}, {3, 4}, {375, 500}}) {
    for (uint64_t seed = 0; seed < 500; ++seed) {
      const auto [top, left, size] = RandomView(image, 8, seed).source;
      ASSERT_TRUE(top >= 0 && size.height > 0 && top + size.height <= image.height) << seed;
      ASSERT_TRUE(left >= 0 && size.width > 0 && left + size.width <= image.width) << seed;
    }
  }
}

TEST(ViewsTest, AThinImageGivesItsMiddle) {
  EXPECT_EQ(RandomView({30, 1000}, 8, /*seed=*/0).source, (Box{.left = 480, .size = {30, 40}}));
}

TEST(ViewsTest, RandomViewsAreDistributedAsTorchvisions) {
  constexpr int kDraws = 20'000;
  Box sum;
  int mirrored = 0;
  for (uint64_t seed = 0; seed < kDraws; ++seed) {
    const View view = RandomView({375, 500}, 224, seed);
    sum.top += view.source.top;
    sum.left += view.source.left;
    sum.size.height += view.source.size.height;
    sum.size.width += view.source.size.width;
    mirrored += view.mirrored ? 1 : 0;
  }
  // The means of 100,000 calls of RandomResizedCrop.get_params.
  EXPECT_NEAR(1.0 * sum.top / kDraws, 52.5, 2);
  EXPECT_NEAR(1.0 * sum.left / kDraws, 109.3, 2);
  EXPECT_NEAR(1.0 * sum.size.height / kDraws, 269.7, 2);
  EXPECT_NEAR(1.0 * sum.size.width / kDraws, 281.2, 2);
  EXPECT_NEAR(1.0 * mirrored / kDraws, 0.5, 0.02);
}

}  // namespace
}  // namespace gradsum
