#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

// It needs <cstdio> before it.
// clang-format off
#include <jpeglib.h>
// clang-format on
#include <png.h>

namespace gradsum::test {

struct Png {
  uint32_t height = 1;
  uint32_t width = 1;
  int colour_type = PNG_COLOR_TYPE_RGB;
  int bit_depth = 8;
  bool interlaced = false;
  std::vector<png_color> palette;
  std::vector<uint8_t> palette_alpha;
  // Left out of the file if 0.
  double gamma = 0;
  // Rows, packed as the format has them.
  std::vector<uint8_t> values;
};

inline std::string PngBytes(const Png& image) {
  std::string bytes;
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  const auto append = [](png_structp writer, png_bytep data, size_t size) {
    static_cast<std::string*>(png_get_io_ptr(writer))->append(data, data + size);
  };
  png_set_write_fn(png, &bytes, append, [](png_structp /*writer*/) {});
  png_set_IHDR(png, info, image.width, image.height, image.bit_depth, image.colour_type,
               image.interlaced ? PNG_INTERLACE_ADAM7 : PNG_INTERLACE_NONE,
               PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  if (!image.palette.empty()) png_set_PLTE(png, info, image.palette.data(), image.palette.size());
  if (!image.palette_alpha.empty()) {
    png_set_tRNS(png, info, image.palette_alpha.data(), image.palette_alpha.size(), nullptr);
  }
  if (image.gamma != 0) png_set_gAMA(png, info, image.gamma);
  png_write_info(png, info);
  const size_t row_bytes = image.values.size() / image.height;
  for (int passes = png_set_interlace_handling(png); passes > 0; --passes) {
    for (size_t y = 0; y < image.height; ++y) png_write_row(png, &image.values[y * row_bytes]);
  }
  png_write_end(png, nullptr);
  png_destroy_write_struct(&png, &info);
  return bytes;
}

struct Jpeg {
  uint32_t height = 1;
  uint32_t width = 1;
  J_COLOR_SPACE given_as = JCS_RGB;
  J_COLOR_SPACE stored_as = JCS_YCbCr;
  bool progressive = false;
  // [height, width, channel]
  std::vector<uint8_t> values;
};

inline std::string JpegBytes(Jpeg image) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct jpeg{.err = jpeg_std_error(&errors)};
  jpeg_create_compress(&jpeg);
  unsigned char* buffer = nullptr;
  unsigned long size = 0;  // NOLINT(google-runtime-int): libjpeg's type
  jpeg_mem_dest(&jpeg, &buffer, &size);
  const size_t row_bytes = image.values.size() / image.height;
  jpeg.image_height = image.height;
  jpeg.image_width = image.width;
  jpeg.input_components = row_bytes / image.width;
  jpeg.in_color_space = image.given_as;
  jpeg_set_defaults(&jpeg);
  jpeg_set_colorspace(&jpeg, image.stored_as);
  jpeg_set_quality(&jpeg, 100, /*force_baseline=*/TRUE);
  if (image.progressive) jpeg_simple_progression(&jpeg);
  jpeg_start_compress(&jpeg, /*write_all_tables=*/TRUE);
  for (size_t y = 0; y < image.height; ++y) {
    JSAMPROW row = &image.values[y * row_bytes];
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
  jpeg_destroy_compress(&jpeg);
  std::string bytes(buffer, buffer + size);
  std::free(buffer);
  return bytes;
}

// RGB values that neither repeat nor compress.
inline std::vector<uint8_t> Noise(size_t height, size_t width) {
  std::vector<uint8_t> values(height * width * 3);
  uint32_t state = 1;
  for (uint8_t& value : values) {
    state = state * 1664525 + 1013904223;
    value = state >> 24;
  }
  return values;
}

}  // namespace gradsum::test
