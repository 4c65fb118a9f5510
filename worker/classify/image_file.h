#pragma once

#include <cstdint>
#include <filesystem>

#include "worker/classify/rgb_image.h"

namespace gradsum {

// A small file can decode to gigabytes, and every loader thread holds one whole image.
inline constexpr int64_t kMaxImagePixels = 100'000'000;

// Decodes a JPEG, PNG, WebP, GIF, BMP, TIFF or PNM file, whatever its name says. Alpha is dropped,
// and 16-bit values keep their high byte. Throws an InputError that names the file and the cause;
// for an image over the limit, it does so from the header. Thread-safe.
RgbImage ReadImageFile(const std::filesystem::path& path);

}  // namespace gradsum
