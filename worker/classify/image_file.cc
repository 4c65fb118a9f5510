#include "worker/classify/image_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <string_view>
#include <system_error>

#include "worker/classify/image_decoder.h"
#include "worker/classify/refuse_file.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kJpegSignature = "\xff\xd8\xff";
constexpr std::string_view kPngSignature = "\x89PNG";

[[noreturn]] void RefuseWithErrno(const fs::path& path) {
  Refuse(path, "cannot read: ", std::generic_category().message(errno));
}

std::unique_ptr<ImageDecoder> ChooseDecoder(const fs::path& path, std::FILE* file) {
  std::array<char, kPngSignature.size()> bytes{};
  const std::string_view start(bytes.data(), std::fread(bytes.data(), 1, bytes.size(), file));
  if (std::ferror(file) != 0 || std::fseek(file, 0, SEEK_SET) != 0) RefuseWithErrno(path);
  if (start.starts_with(kJpegSignature)) return MakeJpegDecoder(file);
  if (start.starts_with(kPngSignature)) return MakePngDecoder(file);
  Refuse(path, start.empty() ? "empty" : "not a JPEG or PNG image", "; replace or remove it");
}

}  // namespace

RgbImage ReadImageFile(const fs::path& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"),
                                                             std::fclose);
  if (file == nullptr) RefuseWithErrno(path);
  const std::unique_ptr<ImageDecoder> decoder = ChooseDecoder(path, file.get());
  try {
    const Dimensions size = decoder->ReadHeader();
    if (size.height * size.width > kMaxImagePixels) {
      Refuse(path, "its header gives the size ", size.width, " x ", size.height,
             ", over the limit of ", kMaxImagePixels, " pixels; scale it down or remove it");
    }
    RgbImage image = RgbImage::Black(size);
    decoder->ReadPixels(image);
    return image;
  } catch (const DecodeError& error) {
    if (std::ferror(file.get()) != 0) RefuseWithErrno(path);
    Refuse(path, "damaged or truncated (", error.what(), "); replace or remove it");
  }
}

}  // namespace gradsum
