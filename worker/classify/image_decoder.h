#pragma once

#include <cstdio>
#include <memory>
#include <stdexcept>

#include "worker/classify/rgb_image.h"

namespace gradsum {

// Carries the codec's own description of what is wrong with a file.
class DecodeError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Reads one file in two stages, so that the caller can refuse an image before it takes up memory.
// Call each method once, in order. Both throw DecodeError.
class ImageDecoder {
 public:
  ImageDecoder() = default;
  ImageDecoder(const ImageDecoder&) = delete;
  ImageDecoder& operator=(const ImageDecoder&) = delete;
  virtual ~ImageDecoder() = default;

  virtual Dimensions ReadHeader() = 0;
  // `image` has the header's size.
  virtual void ReadPixels(RgbImage& image) = 0;
};

// `file` must outlive the decoder.
std::unique_ptr<ImageDecoder> MakeJpegDecoder(std::FILE* file);
std::unique_ptr<ImageDecoder> MakePngDecoder(std::FILE* file);

}  // namespace gradsum
