#include <leptonica/allheaders.h>
#include <tiffio.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "worker/classify/image_decoder.h"
#include "worker/classify/leptonica_input.h"

namespace gradsum {
namespace {

struct DestroyPix {
  void operator()(PIX* pix) const { pixDestroy(&pix); }
};
using PixPointer = std::unique_ptr<PIX, DestroyPix>;

// The libraries' handlers are global, and they run on the thread that is decoding.
thread_local std::string first_error;

void OnLeptonicaMessage(const char* message) {
  std::string_view text = message;  // "Error in FUNCTION: CAUSE\n"
  if (!first_error.empty() || !text.starts_with("Error in ")) return;
  text.remove_prefix(text.find(": ") + 2);
  first_error = text.substr(0, text.find('\n'));
}

// Leptonica itself carries on past a damaged strip of a colour TIFF.
void OnTiffError(thandle_t /*file*/, const char* function, const char* format, va_list values) {
  // A bad tag either harms no pixel or fails the whole read.
  const std::string_view source = function == nullptr ? "" : function;
  if (source == "_TIFFVSetField" || source == "TIFFFetchNormalTag") return;
  std::array<char, 256> text{};
  std::vsnprintf(text.data(), text.size(), format, values);
  if (first_error.empty()) first_error = text.data();
}

void StartCatchingErrors() {
  static std::once_flag once;
  std::call_once(once, [] {
    leptSetStderrHandler(OnLeptonicaMessage);
    TIFFSetErrorHandlerExt(OnTiffError);
  });
  first_error.clear();
}

PixPointer Checked(PIX* result) {
  PixPointer pix(result);
  if (!first_error.empty()) throw DecodeError(first_error);
  if (pix == nullptr) throw DecodeError("bad pixel data");
  return pix;
}

std::string ReadAll(std::FILE* file) {
  std::string bytes;
  std::array<char, 1 << 14> block{};
  while (const size_t size = std::fread(block.data(), 1, block.size(), file)) {
    bytes.append(block.data(), size);
  }
  return bytes;
}

// Leptonica would give these other pixels than Pillow does, and report nothing.
void RefuseIfMisread(const LeptonicaInput& input, PIX* pix) {
  const int bits = input.bits_per_sample;
  if (input.bytes.starts_with("P3") && bits > 8) throw DecodeError("a 16-bit ASCII PPM");
  if (input.format != IFF_TIFF) return;
  if ((bits == 2 || bits == 4) && input.has_palette == 0) {
    throw DecodeError("a 2- or 4-bit grey TIFF");
  }
  int is_opaque = 1;
  if (input.samples_per_pixel == 4) pixAlphaIsOpaque(pix, &is_opaque);
  if (is_opaque == 0) throw DecodeError("a colour TIFF with transparent pixels");
}

PixPointer DecodeTo32Bits(const LeptonicaInput& input) {
  PixPointer pix = Checked(pixReadMem(input.data(), input.bytes.size()));
  RefuseIfMisread(input, pix.get());
  if (input.bytes.starts_with("P5") && pixGetDepth(pix.get()) == 16) {
    // Leptonica takes a PGM's big-endian values for little-endian ones.
    pix = Checked(pixConvert16To8(pix.get(), L_LS_BYTE));
  }
  pix = Checked(pixRemoveColormap(pix.get(), REMOVE_CMAP_TO_FULL_COLOR));
  return pixGetDepth(pix.get()) == 32 ? std::move(pix) : Checked(pixConvertTo32(pix.get()));
}

}  // namespace

RgbImage DecodeWithLeptonica(std::FILE* file, int format, MakeImage make_image) {
  StartCatchingErrors();
  const LeptonicaInput input = PrepareForLeptonica(ReadAll(file), format);
  RgbImage image = make_image(input.size);
  const PixPointer pix = DecodeTo32Bits(input);
  // A TIFF may have been turned upright, and a GIF's first frame may cover only part of it.
  const Dimensions size{.height = pixGetHeight(pix.get()), .width = pixGetWidth(pix.get())};
  if (size != image.size) image = make_image(size);

  // Before 1.84, Leptonica leaves a 32-bit BMP in the file's order, with blue first.
  const bool is_bgr =
      LIBLEPT_MINOR_VERSION < 84 && format == IFF_BMP && input.samples_per_pixel == 4;
  const uint32_t* word = pixGetData(pix.get());
  for (size_t i = 0; i < image.pixels.size(); i += kRgbChannels, ++word) {
    image.pixels[i] = *word >> (is_bgr ? L_BLUE_SHIFT : L_RED_SHIFT);
    image.pixels[i + 1] = *word >> L_GREEN_SHIFT;
    image.pixels[i + 2] = *word >> (is_bgr ? L_RED_SHIFT : L_BLUE_SHIFT);
  }
  return image;
}

}  // namespace gradsum
