#include <png.h>

#include <csetjmp>
#include <new>
#include <string>

#include <absl/functional/function_ref.h>

#include "worker/classify/image_decoder.h"

namespace gradsum {
namespace {

// libpng's simplified interface would apply gamma, which Pillow and torchvision don't.
class PngDecoder {
 public:
  explicit PngDecoder(std::FILE* file)
      : png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, &error_, OnError, IgnoreWarning)),
        info_(png_create_info_struct(png_)) {
    if (info_ == nullptr) {
      png_destroy_read_struct(&png_, nullptr, nullptr);
      throw std::bad_alloc();
    }
    png_init_io(png_, file);
  }

  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  RgbImage Decode(MakeImage make_image) {
    Call([&] {
      // The caller has its own limit, and a clearer message.
      png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
      // Skips text and colour profiles, which can be compressed and of any size.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, /*num_chunks=*/-1);
      png_read_info(png_, info_);
    });
    RgbImage image = make_image(
        {.height = png_get_image_height(png_, info_), .width = png_get_image_width(png_, info_)});
    Call([&] {
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_strip_alpha(png_);
      png_set_gray_to_rgb(png_);
      const int passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      for (int pass = 0; pass < passes; ++pass) {
        for (int64_t y = 0; y < image.size.height; ++y) png_read_row(png_, image.Row(y), nullptr);
      }
      png_read_end(png_, nullptr);
    });
    return image;
  }

 private:
  // An error jumps back here, so `calls` must hold nothing with a destructor.
  void Call(absl::FunctionRef<void()> calls) {
    if (setjmp(png_jmpbuf(png_)) != 0) throw DecodeError(error_);
    calls();
  }

  [[noreturn]] static void OnError(png_structp png, const char* text) {
    *static_cast<std::string*>(png_get_error_ptr(png)) = text;
    png_longjmp(png, 1);
  }

  static void IgnoreWarning(png_structp /*png*/, const char* /*text*/) {}

  std::string error_;
  png_structp png_;
  png_infop info_;
};

}  // namespace

RgbImage DecodePng(std::FILE* file, MakeImage make_image) {
  return PngDecoder(file).Decode(make_image);
}

}  // namespace gradsum
