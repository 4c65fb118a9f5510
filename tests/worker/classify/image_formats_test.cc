#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <absl/time/clock.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/base/child_process.h"
#include "common/base/input_error.h"
#include "tests/support/scratch_dir.h"
#include "worker/classify/image_file.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

MATCHER(IsWithinOne, "") { return std::abs(std::get<0>(arg) - std::get<1>(arg)) <= 1; }

// Pillow writes the files, and is the reference for their pixels.
class ImageFormatsTest : public ::testing::Test {
 protected:
  static void SetUpTestSuite() {
    dir_ = std::make_unique<test::ScratchDir>();
    const auto python = ChildProcess::Start({PYTHON_WITH_PILLOW, IMAGES_SCRIPT, dir_->path()});
    ASSERT_EQ(python.status(), absl::OkStatus());
    ASSERT_EQ((*python)->WaitUntil(absl::Now() + absl::Seconds(90)), absl::OkStatus());
  }
  static void TearDownTestSuite() { dir_.reset(); }

  void SetUp() override { ::testing::internal::CaptureStderr(); }
  void TearDown() override { EXPECT_EQ(::testing::internal::GetCapturedStderr(), ""); }

  static std::string Bytes(const fs::path& name) { return test::ReadFile(dir_->path() / name); }

  static std::vector<fs::path> Images(const fs::path& group) {
    std::vector<fs::path> names;
    for (const fs::path& file : fs::directory_iterator(dir_->path() / group)) {
      if (file.extension() != ".rgb") names.push_back(group / file.filename());
    }
    EXPECT_FALSE(names.empty());
    return names;
  }

  static RgbImage Pillows(const fs::path& name) {
    const std::string bytes = Bytes(name.string() + ".rgb");
    std::array<uint32_t, 2> size{};
    std::memcpy(size.data(), bytes.data(), sizeof size);
    return {.size = {.height = size[1], .width = size[0]},
            .pixels = {bytes.begin() + sizeof size, bytes.end()}};
  }

  static RgbImage ReadNamedJpg(const std::string& bytes) {
    fs::remove(dir_->path() / "a.jpg");  // Overwriting a file makes ext4 flush it.
    return ReadImageFile(dir_->Write("a.jpg", bytes));
  }

  static void ExpectRefused(const std::string& bytes, const std::string& cause) {
    const std::string path = dir_->path() / "a.jpg";
    EXPECT_THAT([&] { ReadNamedJpg(bytes); },
                ThrowsMessage<InputError>(AllOf(StartsWith(path + ": "), HasSubstr(cause))));
  }

  static inline std::unique_ptr<test::ScratchDir> dir_;
};

TEST_F(ImageFormatsTest, GivesPillowsPixelsWhateverTheName) {
  for (const fs::path& name : Images("exact")) {
    SCOPED_TRACE(name);
    const RgbImage image = ReadNamedJpg(Bytes(name));
    EXPECT_EQ(image.size, Pillows(name).size);
    EXPECT_EQ(image.pixels, Pillows(name).pixels);
  }
  for (const fs::path& name : Images("rounded")) {
    EXPECT_THAT(ReadNamedJpg(Bytes(name)).pixels, Pointwise(IsWithinOne(), Pillows(name).pixels))
        << name;
  }
}

TEST_F(ImageFormatsTest, RefusesFormsThatWouldBeMisread) {
  const std::map<std::string, std::string> causes = {
      {"16_bit.bmp", "16 bits a pixel"},         {"other_masks.bmp", "compressed BMP"},
      {"16_bit_ascii.ppm", "16-bit ASCII PPM"},  {"10_bit.pgm", "bad header"},
      {"transparent.tif", "transparent pixels"}, {"4_bit.tif", "4-bit grey"}};
  for (const fs::path& name : Images("refused")) {
    ExpectRefused(Bytes(name), causes.at(name.filename()));
  }
}

TEST_F(ImageFormatsTest, ACutFileIsRefusedUnlessItsFirstImageIsWhole) {
  for (const fs::path& name : Images("exact")) {
    const std::string whole = Bytes(name);
    for (size_t size = 12; size < whole.size() - 4; size += whole.size() / 8) {
      SCOPED_TRACE(name.string() + " cut to " + std::to_string(size));
      try {
        EXPECT_EQ(ReadNamedJpg(whole.substr(0, size)).pixels, Pillows(name).pixels);
      } catch (const InputError& error) {
        EXPECT_THAT(error.what(), HasSubstr("a.jpg: damaged or truncated"));
      }
    }
  }
}

TEST_F(ImageFormatsTest, RefusesADamagedTiffStrip) {
  std::string bytes = Bytes("exact/tiff_adobe_deflate.tif");
  bytes[100] ^= 1;
  ExpectRefused(bytes, "damaged");
}

// Decoding these files would report damage instead.
TEST_F(ImageFormatsTest, RefusesTooManyPixelsFromTheHeader) {
  using std::string_literals::operator""s;
  const std::string side = "\xff\x3f";  // 16383
  // The image must still be one strip, or some releases of libtiff refuse the header itself.
  std::string tiff = Bytes("exact/RGB.tif").replace(18, 2, side).replace(30, 2, side);
  const std::string rows_per_strip = "\x16\x01\x04\0\x01\0\0\0"s;
  tiff.replace(tiff.find(rows_per_strip) + rows_per_strip.size(), 2, side);
  for (const std::string& bytes : {
           Bytes("exact/RGB.bmp").replace(18, 2, side).replace(22, 2, side),
           Bytes("exact/transparent.gif").replace(6, 4, side + side),
           tiff,
           Bytes("exact/lossy_RGB.webp").replace(26, 4, side + side),
           "P6\n16383 16383\n255\n0"s,
       }) {
    ExpectRefused(bytes, "16383 x 16383, over the limit");
  }
  ExpectRefused(Bytes("exact/RGB.tif").replace(21, 1, "\x80"), "a side of over 2^31 pixels");
}

}  // namespace
}  // namespace gradsum
