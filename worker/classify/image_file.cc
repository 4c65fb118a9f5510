#include "worker/classify/image_file.h"

#include <leptonica/allheaders.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <memory>

#include "worker/classify/image_decoder.h"
#include "worker/classify/refuse_file.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

// What findFileFormatBuffer looks at.
constexpr size_t kSignatureBytes = 12;

RgbImage Decode(const fs::path& path, std::FILE* file, MakeImage make_image) {
  std::array<uint8_t, kSignatureBytes> start{};
  const bool is_empty = std::fread(start.data(), 1, start.size(), file) == 0;
  if (std::ferror(file) != 0 || std::fseek(file, 0, SEEK_SET) != 0) RefuseWithErrno(path);
  int format = IFF_UNKNOWN;
  findFileFormatBuffer(start.data(), &format);
  switch (format) {
    case IFF_JFIF_JPEG:
      return DecodeJpeg(file, make_image);
    case IFF_PNG:
      return DecodePng(file, make_image);
    case IFF_BMP:
    case IFF_GIF:
    case IFF_PNM:
    case IFF_TIFF:
    case IFF_WEBP:
      return DecodeWithLeptonica(file, format, make_image);
    default:
      Refuse(path, is_empty ? "empty" : "not a JPEG, PNG, WebP, GIF, BMP, TIFF, PPM or PGM image",
             "; replace or remove it");
  }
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
    Refuse(path, "damaged or truncated, or a form that can't be read (", error.what(),
           "); save it again as PNG or JPEG, or remove it");
  }
}

}  // namespace gradsum
