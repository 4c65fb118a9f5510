#include "worker/classify/image_file.h"

#include <array>
#include <cstdio>
#include <memory>
#include <string_view>

#include "worker/classify/image_decoder.h"
#include "worker/classify/refuse_file.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kJpegSignature = "\xff\xd8\xff";
constexpr std::string_view kPngSignature = "\x89PNG";

RgbImage Decode(const fs::path& path, std::FILE* file, MakeImage make_image) {
  std::array<char, kPngSignature.size()> bytes{};
  const std::string_view start(bytes.data(), std::fread(bytes.data(), 1, bytes.size(), file));
  if (std::ferror(file) != 0 || std::fseek(file, 0, SEEK_SET) != 0) RefuseWithErrno(path);
  if (start.starts_with(kJpegSignature)) return DecodeJpeg(file, make_image);
  if (start.starts_with(kPngSignature)) return DecodePng(file, make_image);
  Refuse(path, start.empty() ? "empty" : "not a JPEG or PNG image", "; replace or remove it");
}

}  // namespace

RgbImage ReadImageFile(const fs::path& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"),
                                                             std::fclose);
  if (file == nullptr) RefuseWithErrno(path);
  const auto make_image = [&](Dimensions size) {
    if (size.height * size.width > kMaxImagePixels) {
      Refuse(path, "its header gives the size ", size.width, " x ", size.height,
             ", over the limit of ", kMaxImagePixels, " pixels; scale it down or remove it");
    }
    return RgbImage::Black(size);
  };
  try {
    return Decode(path, file.get(), make_image);
  } catch (const DecodeError& error) {
    if (std::ferror(file.get()) != 0) RefuseWithErrno(path);
    Refuse(path, "damaged or truncated (", error.what(), "); replace or remove it");
  }
}

}  // namespace gradsum
