#include "worker/classify/image_file.h"

#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <zlib.h>

#include "common/base/input_error.h"
#include "tests/support/scratch_dir.h"
#include "tests/worker/classify/image_bytes.h"

namespace gradsum {
namespace {

using test::JpegBytes;
using test::Noise;
using test::PngBytes;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

// JPEG's colour conversion rounds.
auto IsAbout(int red, int green, int blue) {
  const auto near = [](int value) {
    return AllOf(::testing::Ge(value - 1), ::testing::Le(value + 1));
  };
  return ElementsAre(near(red), near(green), near(blue));
}

std::string BigEndian(uint32_t value, int bytes) {
  std::string text;
  for (int byte = bytes - 1; byte >= 0; --byte) text += static_cast<char>(value >> (8 * byte));
  return text;
}

std::string NoisyPng() { return PngBytes({.height = 16, .width = 16, .values = Noise(16, 16)}); }

std::string NoisyJpeg(bool progressive = false) {
  return JpegBytes(
      {.height = 16, .width = 24, .progressive = progressive, .values = Noise(16, 24)});
}

std::string PngThatClaims(uint32_t width, uint32_t height) {
  std::string bytes = NoisyPng().replace(16, 8, BigEndian(width, 4) + BigEndian(height, 4));
  const uint32_t checksum = crc32(0, reinterpret_cast<const Bytef*>(&bytes[12]), 17);
  return bytes.replace(29, 4, BigEndian(checksum, 4));
}

class ImageFileTest : public ::testing::Test {
 protected:
  RgbImage Read(const std::string& bytes) { return ReadImageFile(dir_.Write("a.jpg", bytes)); }

  std::vector<uint8_t> Pixels(const test::Png& png) { return Read(PngBytes(png)).pixels; }

  void ExpectRefused(const std::string& bytes, const std::string& cause) {
    const std::string path = dir_.path() / "a.jpg";
    EXPECT_THAT([&] { Read(bytes); },
                ThrowsMessage<InputError>(AllOf(StartsWith(path + ": "), HasSubstr(cause))))
        << bytes.size() << " bytes";
  }

  test::ScratchDir dir_;
};

TEST_F(ImageFileTest, ReadsAPngNamedJpgInterlacedOrNot) {
  for (const bool interlaced : {false, true}) {
    const RgbImage image =
        Read(PngBytes({.height = 9, .width = 5, .interlaced = interlaced, .values = Noise(9, 5)}));
    EXPECT_EQ(image.size, (Dimensions{.height = 9, .width = 5}));
    EXPECT_EQ(image.pixels, Noise(9, 5));
  }
}

TEST_F(ImageFileTest, RepeatsGreyOverTheChannels) {
  constexpr int kGrey = PNG_COLOR_TYPE_GRAY;
  EXPECT_THAT(Pixels({.colour_type = kGrey, .values = {77}}), ElementsAre(77, 77, 77));
  EXPECT_THAT(Pixels({.width = 2, .colour_type = kGrey, .bit_depth = 1, .values = {0b0100'0000}}),
              ElementsAre(0, 0, 0, 255, 255, 255));
  EXPECT_THAT(
      Read(JpegBytes({.given_as = JCS_GRAYSCALE, .stored_as = JCS_GRAYSCALE, .values = {77}}))
          .pixels,
      ElementsAre(77, 77, 77));
}

TEST_F(ImageFileTest, LooksUpAPaletteWhateverItsTransparency) {
  for (const std::vector<uint8_t>& alpha : {std::vector<uint8_t>{}, {0, 128}}) {
    EXPECT_THAT(Pixels({.width = 2,
                        .colour_type = PNG_COLOR_TYPE_PALETTE,
                        .bit_depth = 4,
                        .palette = {{1, 2, 3}, {40, 50, 60}},
                        .palette_alpha = alpha,
                        .values = {0x10}}),
                ElementsAre(40, 50, 60, 1, 2, 3));
  }
}

TEST_F(ImageFileTest, DropsAlphaWithoutBlending) {
  EXPECT_THAT(Pixels({.colour_type = PNG_COLOR_TYPE_RGBA, .values = {10, 20, 30, 0}}),
              ElementsAre(10, 20, 30));
  EXPECT_THAT(Pixels({.colour_type = PNG_COLOR_TYPE_GA, .values = {90, 128}}),
              ElementsAre(90, 90, 90));
}

TEST_F(ImageFileTest, KeepsTheHighByteOfSixteenBitsAndIgnoresGamma) {
  EXPECT_THAT(Pixels({.bit_depth = 16, .gamma = 1, .values = {10, 255, 128, 0, 255, 1}}),
              ElementsAre(10, 128, 255));
  EXPECT_THAT(Pixels({.colour_type = PNG_COLOR_TYPE_GRAY, .bit_depth = 16, .values = {64, 7}}),
              ElementsAre(64, 64, 64));
}

TEST_F(ImageFileTest, ReadsBaselineAndProgressiveJpeg) {
  for (const bool progressive : {false, true}) {
    EXPECT_THAT(Read(JpegBytes({.progressive = progressive, .values = {200, 100, 30}})).pixels,
                IsAbout(200, 100, 30));
    EXPECT_EQ(Read(NoisyJpeg(progressive)).size, (Dimensions{.height = 16, .width = 24}));
  }
}

TEST_F(ImageFileTest, ConvertsCmykAsPillowDoes) {
  for (const J_COLOR_SPACE stored_as : {JCS_CMYK, JCS_YCCK}) {
    // The inks (0, 100, 200, 55), inverted as in Adobe's files.
    const std::string bytes =
        JpegBytes({.given_as = JCS_CMYK, .stored_as = stored_as, .values = {255, 155, 55, 200}});
    EXPECT_THAT(Read(bytes).pixels, IsAbout(200, 122, 43));
  }
}

TEST_F(ImageFileTest, AcceptsStrayBytesThatLeaveThePixelsWhole) {
  std::string padded = NoisyJpeg() + "trailer";
  padded.insert(padded.find("\xff\xda"), "stray");
  EXPECT_EQ(Read(padded).pixels, Read(NoisyJpeg()).pixels);
}

TEST_F(ImageFileTest, RefusesAFileCutOffAnywhere) {
  for (const std::string& whole : {NoisyPng(), NoisyJpeg(), NoisyJpeg(/*progressive=*/true)}) {
    for (size_t size = whole.size() - 1; size > 10; size -= 7) {
      ExpectRefused(whole.substr(0, size), "damaged or truncated");
    }
  }
}

TEST_F(ImageFileTest, RefusesDamagedPixelData) {
  std::string png = NoisyPng();
  png[png.size() / 2] ^= 1;
  ExpectRefused(png, "damaged");
  std::string jpeg = NoisyJpeg();
  ExpectRefused(jpeg.erase(jpeg.size() - 202, 200), "damaged");
}

TEST_F(ImageFileTest, RefusesAJpegWithEndlessScans) {
  std::string bytes = NoisyJpeg(/*progressive=*/true);
  // A first scan at full precision may be repeated without breaking the progression.
  const size_t begin = bytes.find("\xff\xda");
  bytes.resize(bytes.find("\xff\xc4", begin));
  bytes[begin + 13] = 0;
  const std::string scan = bytes.substr(begin);
  for (int i = 0; i < 500; ++i) bytes += scan;
  ExpectRefused(bytes + "\xff\xd9", "more than 500 scans");
}

TEST_F(ImageFileTest, RefusesWhatIsNoImage) {
  ExpectRefused("", "empty");
  ExpectRefused("<html>404</html>", "not a JPEG, PNG, WebP");
  EXPECT_THAT([&] { ReadImageFile(dir_.path() / "gone.png"); },
              ThrowsMessage<InputError>(HasSubstr("gone.png: cannot read: No such file")));
}

// Decoding these files would report damage instead.
TEST_F(ImageFileTest, RefusesTooManyPixelsFromTheHeader) {
  ExpectRefused(PngThatClaims(10'001, 10'000), "10001 x 10000, over the limit of 100000000 pixels");
  ExpectRefused(PngThatClaims(0x7fff'ffff, 0x7fff'ffff), "over the limit");
  std::string jpeg = NoisyJpeg();
  jpeg.replace(jpeg.find("\xff\xc0") + 5, 4, BigEndian(50'000, 2) + BigEndian(60'000, 2));
  ExpectRefused(jpeg, "60000 x 50000, over the limit");
}

}  // namespace
}  // namespace gradsum
