#include "worker/classify/leptonica_input.h"

#include <leptonica/allheaders.h>
#include <webp/mux.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>

#include "worker/classify/image_decoder.h"

namespace gradsum {
namespace {

// Throws if the file ends first.
template <typename Integer>
int64_t LittleEndianAt(const std::string& bytes, size_t offset) {
  Integer value = 0;
  if (bytes.size() < offset + sizeof value) throw DecodeError("the header is cut short");
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

void PrepareBmp(LeptonicaInput& input) {
  constexpr size_t kPixelsStart = 10, kHeaderBytes = 14, kWidth = 18, kHeight = 22, kBits = 28,
                   kCompression = 30, kPixelBytes = 34, kRedMask = 54, kBlueMask = 62;
  constexpr int64_t kShortestHeader = 40, kMasked = 3;
  std::string& bytes = input.bytes;
  const auto field = [&](size_t offset) { return LittleEndianAt<int32_t>(bytes, offset); };
  if (field(kHeaderBytes) < kShortestHeader) throw DecodeError("an OS/2 BMP");
  input.size = {.height = std::abs(field(kHeight)), .width = std::abs(field(kWidth))};
  const int64_t bits = LittleEndianAt<uint8_t>(bytes, kBits);
  if (bits == 16) throw DecodeError("a BMP with 16 bits a pixel");
  input.bits_per_sample = bits < 8 ? bits : 8;
  input.samples_per_pixel = (bits + 7) / 8;

  // Most editors save alpha with masks that only spell out the usual order of the channels.
  if (field(kCompression) == kMasked && field(kRedMask) == 0xff0000 && field(kBlueMask) == 0xff) {
    bytes[kCompression] = 0;
  }
  // Some pad the file, and count the padding as pixels.
  const uint64_t row_bytes = (input.size.width * bits + 31) / 32 * 4;
  const uint64_t end = field(kPixelsStart) + row_bytes * input.size.height;
  bytes.replace(kPixelBytes, sizeof(int32_t), sizeof(int32_t), '\0');
  if (bytes.size() > end) bytes.resize(end);
}

std::string FirstWebpFrame(const LeptonicaInput& input) {
  const WebPData file{.bytes = input.data(), .size = input.bytes.size()};
  const std::unique_ptr<WebPMux, decltype(&WebPMuxDelete)> frames(
      WebPMuxCreate(&file, /*copy_data=*/0), WebPMuxDelete);
  WebPMuxFrameInfo first{};
  if (WebPMuxGetFrame(frames.get(), 1, &first) != WEBP_MUX_OK) throw DecodeError("bad WebP chunks");
  const std::unique_ptr<WebPData, decltype(&WebPDataClear)> frame(&first.bitstream, WebPDataClear);
  return {frame->bytes, frame->bytes + frame->size};
}

void ReadHeader(LeptonicaInput& input) {
  int width = 0;
  int height = 0;
  if (pixReadHeaderMem(input.data(), input.bytes.size(), nullptr, &width, &height,
                       &input.bits_per_sample, &input.samples_per_pixel, &input.has_palette) != 0) {
    throw DecodeError("bad header");
  }
  if (width < 0 || height < 0) throw DecodeError("a side of over 2^31 pixels");
  input.size = {.height = height, .width = width};
}

}  // namespace

LeptonicaInput PrepareForLeptonica(std::string bytes, int format) {
  LeptonicaInput input{.bytes = std::move(bytes), .format = format};
  if (format == IFF_WEBP) input.bytes = FirstWebpFrame(input);
  // Leptonica would decode a whole BMP or GIF to find its size.
  if (format == IFF_BMP) {
    PrepareBmp(input);
  } else if (format == IFF_GIF) {
    input.size = {.height = LittleEndianAt<uint16_t>(input.bytes, 8),
                  .width = LittleEndianAt<uint16_t>(input.bytes, 6)};
  } else {
    ReadHeader(input);
  }
  return input;
}

}  // namespace gradsum
