#pragma once

#include <cstdio>
#include <stdexcept>

#include <absl/functional/function_ref.h>

#include "worker/classify/rgb_image.h"

namespace gradsum {

// Carries the codec's own description of what is wrong with a file.
class DecodeError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Makes the image to decode into, of the size in the file's header. It may throw, to refuse an
// image before it takes up memory.
using MakeImage = absl::FunctionRef<RgbImage(Dimensions)>;

// All three throw DecodeError.
RgbImage DecodeJpeg(std::FILE* file, MakeImage make_image);
RgbImage DecodePng(std::FILE* file, MakeImage make_image);
// For BMP, GIF, PNM, TIFF and WebP; `format` is one of Leptonica's IFF_ constants. Leptonica's own
// readers of JPEG and PNG print warnings, and refuse JPEGs whose stray bytes harm no pixel.
RgbImage DecodeWithLeptonica(std::FILE* file, int format, MakeImage make_image);

}  // namespace gradsum
