#pragma once

#include <cstdint>
#include <string>

#include "worker/classify/rgb_image.h"

namespace gradsum {

// An image file, with what has to be known about it before Leptonica decodes it.
struct LeptonicaInput {
  const uint8_t* data() const { return reinterpret_cast<const uint8_t*>(bytes.data()); }

  std::string bytes;
  // One of Leptonica's IFF_ constants.
  int format = 0;
  Dimensions size;
  int bits_per_sample = 0;
  int samples_per_pixel = 0;
  int has_palette = 0;
};

// Reads the header and decodes nothing. Common forms of BMP and WebP that Leptonica refuses become
// plain forms with the same pixels. Throws DecodeError.
LeptonicaInput PrepareForLeptonica(std::string bytes, int format);

}  // namespace gradsum
