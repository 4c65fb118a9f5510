#include <array>
#include <csetjmp>
#include <cstdio>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>
// These two need <cstdio> before them, and this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "worker/classify/image_decoder.h"

namespace gradsum {
namespace {

constexpr int64_t kCmykChannels = 4;
// Encoders write about ten scans. Each covers the whole image, so a small file could take hours.
constexpr int kMaxScans = 500;

// Oddities of real cameras and editors. After any other warning, libjpeg makes pixels up.
bool IsHarmless(int warning) {
  return warning == JWRN_EXTRANEOUS_DATA || warning == JWRN_JFIF_MAJOR ||
         warning == JWRN_ADOBE_XFORM || warning == JWRN_NOT_SEQUENTIAL;
}

// Follows Adobe's convention, as Pillow does: 255 means no ink.
void CmykToRgb(std::span<const uint8_t> cmyk, uint8_t* rgb) {
  for (size_t pixel = 0; pixel < cmyk.size(); pixel += kCmykChannels) {
    const int black = cmyk[pixel + 3];
    for (const int ink : cmyk.subspan(pixel, kRgbChannels)) *rgb++ = (ink * black + 127) / 255;
  }
}

class JpegDecoder {
 public:
  explicit JpegDecoder(std::FILE* file) : file_(file) {
    jpeg_.client_data = this;
    jpeg_.err = jpeg_std_error(&errors_);
    errors_.error_exit = OnError;
    errors_.emit_message = OnMessage;
    progress_.progress_monitor = OnProgress;
  }

  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg_); }

  RgbImage Decode(MakeImage make_image) {
    Call([&] {
      jpeg_create_decompress(&jpeg_);
      jpeg_.progress = &progress_;
      jpeg_stdio_src(&jpeg_, file_);
      jpeg_read_header(&jpeg_, /*require_image=*/TRUE);
    });
    RgbImage image = make_image({.height = jpeg_.image_height, .width = jpeg_.image_width});
    // libjpeg turns everything else into RGB itself.
    const bool is_cmyk = jpeg_.out_color_space == JCS_CMYK;
    if (!is_cmyk) jpeg_.out_color_space = JCS_RGB;
    std::vector<uint8_t> cmyk_row(is_cmyk ? image.size.width * kCmykChannels : 0);
    Call([&] {
      jpeg_start_decompress(&jpeg_);
      for (int64_t y = 0; y < image.size.height; ++y) {
        JSAMPROW row = is_cmyk ? cmyk_row.data() : image.Row(y);
        jpeg_read_scanlines(&jpeg_, &row, 1);
        if (is_cmyk) CmykToRgb(cmyk_row, image.Row(y));
      }
      jpeg_finish_decompress(&jpeg_);
    });
    return image;
  }

 private:
  // An error jumps back here, so `calls` must hold nothing with a destructor.
  void Call(absl::FunctionRef<void()> calls) {
    if (setjmp(on_error_) != 0) throw DecodeError(error_);
    calls();
  }

  static JpegDecoder& Owner(j_common_ptr jpeg) {
    return *static_cast<JpegDecoder*>(jpeg->client_data);
  }

  [[noreturn]] static void OnError(j_common_ptr jpeg) {
    std::array<char, JMSG_LENGTH_MAX> text{};
    jpeg->err->format_message(jpeg, text.data());
    Owner(jpeg).error_ = text.data();
    std::longjmp(Owner(jpeg).on_error_, 1);
  }

  static void OnMessage(j_common_ptr jpeg, int level) {
    const bool is_warning = level < 0;
    if (is_warning && !IsHarmless(jpeg->err->msg_code)) OnError(jpeg);
  }

  static void OnProgress(j_common_ptr jpeg) {
    JpegDecoder& decoder = Owner(jpeg);
    if (decoder.jpeg_.input_scan_number <= kMaxScans) return;
    decoder.error_ = absl::StrCat("more than ", kMaxScans, " scans");
    std::longjmp(decoder.on_error_, 1);
  }

  std::FILE* file_;
  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf on_error_{};
  std::string error_;
};

}  // namespace

RgbImage DecodeJpeg(std::FILE* file, MakeImage make_image) {
  return JpegDecoder(file).Decode(make_image);
}

}  // namespace gradsum
