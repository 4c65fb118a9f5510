#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/base/instruction_sets.h"
#include "common/codec/codec.h"

// Plain loops without branches, which the compiler vectorises once for each instruction set.

namespace gradsum {
namespace {

constexpr int32_t kInfinity = 0x7F800000;
constexpr int32_t kLeastNormal = 0x00800000;
// Adding this constant rounds a small float to an integer, which is then in the low bits.
constexpr float kRounder = 0x1.8p23F;

int32_t Magnitude(float value) { return std::bit_cast<int32_t>(value) & 0x7FFFFFFF; }

float Widen(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16); }

void EncodeBfloat16(const float* __restrict values, int64_t count, std::byte* __restrict encoded) {
  auto* halves = reinterpret_cast<uint16_t*>(encoded);
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<uint32_t>(values[i]);
    const uint32_t nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    halves[i] = Magnitude(values[i]) > kInfinity ? 0x7FC0 : nearest_even;
  }
}

void DecodeBfloat16(const std::byte* __restrict encoded, int64_t count, bool add,
                    float* __restrict values) {
  const auto* halves = reinterpret_cast<const uint16_t*>(encoded);
  if (add) {
    for (int64_t i = 0; i < count; ++i) values[i] += Widen(halves[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) values[i] = Widen(halves[i]);
  }
}

// Encodes `source` plus the carried residual, or with kChange less the carried weights.
template <bool kChange>
void EncodeBlock(const float* __restrict source, const float* __restrict carried,
                 float* __restrict next, std::byte* __restrict encoded) {
  std::array<float, kInt8Block> values;
  // Magnitudes are compared as integers, so that a NaN is the largest.
  int32_t largest = 0;
  for (int i = 0; i < kInt8Block; ++i) {
    // A weight may stay infinite, as in a mask.
    const float change = source[i] == carried[i] ? 0 : source[i] - carried[i];
    values[i] = kChange ? change : source[i] + carried[i];
    largest = std::max(largest, Magnitude(values[i]));
  }
  const float exact = std::bit_cast<float>(std::min(largest, kInfinity)) * (1.0F / 127);
  const uint16_t rounded_up =
      (std::max(std::bit_cast<int32_t>(exact), kLeastNormal) + 0xFFFF) >> 16;
  std::memcpy(encoded, &rounded_up, sizeof rounded_up);
  const float scale = Widen(rounded_up);
  const float inverse = 1 / scale;
  for (int i = 0; i < kInt8Block; ++i) {
    const float shifted = values[i] * inverse + kRounder;
    encoded[2 + i] = static_cast<std::byte>(std::bit_cast<uint32_t>(shifted));
    const float sent = (shifted - kRounder) * scale;
    next[i] = kChange ? carried[i] + sent : values[i] - sent;
  }
}

template <bool kChange>
void EncodeInt8(const float* source, const float* carried, int64_t count, float* next,
                std::byte* encoded) {
  int64_t i = 0;
  for (; i + kInt8Block <= count; i += kInt8Block, encoded += kInt8BlockBytes) {
    EncodeBlock<kChange>(source + i, carried + i, next + i, encoded);
  }
  if (i == count) return;
  std::array<std::array<float, kInt8Block>, 3> padded = {};
  std::copy(source + i, source + count, padded[0].begin());
  std::copy(carried + i, carried + count, padded[1].begin());
  EncodeBlock<kChange>(padded[0].data(), padded[1].data(), padded[2].data(), encoded);
  std::copy_n(padded[2].begin(), count - i, next + i);
}

void DecodeBlock(const std::byte* __restrict encoded, int64_t count, bool add,
                 float* __restrict values) {
  uint16_t half = 0;
  std::memcpy(&half, encoded, sizeof half);
  const float scale = Widen(half);
  const auto* bytes = reinterpret_cast<const int8_t*>(encoded + 2);
  if (add) {
    for (int64_t i = 0; i < count; ++i) values[i] += bytes[i] * scale;
  } else {
    for (int64_t i = 0; i < count; ++i) values[i] = bytes[i] * scale;
  }
}

void DecodeInt8(const std::byte* encoded, int64_t count, bool add, float* values) {
  int64_t i = 0;
  for (; i + kInt8Block <= count; i += kInt8Block, encoded += kInt8BlockBytes) {
    DecodeBlock(encoded, kInt8Block, add, values + i);
  }
  if (i < count) DecodeBlock(encoded, count - i, add, values + i);
}

float* Floats(const at::Tensor& tensor) { return tensor.data_ptr<float>(); }
std::byte* Raw(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

template <typename Set>
class VectorCodec final : public Codec {
 public:
  const char* name() const override { return Set::kName; }

  void EncodeBfloat16(const at::Tensor& values, const at::Tensor& encoded) const override {
    Set::template Run<gradsum::EncodeBfloat16>(Floats(values), values.numel(), Raw(encoded));
  }
  void EncodeGradient(const at::Tensor& gradient, const at::Tensor& residual,
                      const at::Tensor& next_residual, const at::Tensor& encoded) const override {
    Set::template Run<EncodeInt8<false>>(Floats(gradient), Floats(residual), gradient.numel(),
                                         Floats(next_residual), Raw(encoded));
  }
  void EncodeChange(const at::Tensor& target, const at::Tensor& held, const at::Tensor& next_held,
                    const at::Tensor& encoded) const override {
    Set::template Run<EncodeInt8<true>>(Floats(target), Floats(held), target.numel(),
                                        Floats(next_held), Raw(encoded));
  }

 private:
  void Decode(Format format, const at::Tensor& encoded, bool add,
              const at::Tensor& values) const override {
    if (format == Format::kInt8) {
      Set::template Run<DecodeInt8>(Raw(encoded), values.numel(), add, Floats(values));
    } else {
      Set::template Run<DecodeBfloat16>(Raw(encoded), values.numel(), add, Floats(values));
    }
  }
};

}  // namespace

std::vector<std::unique_ptr<Codec>> MakeVectorCodecs() {
  return ForEachInstructionSet([]<typename Set>(Set /*set*/) -> std::unique_ptr<Codec> {
    return std::make_unique<VectorCodec<Set>>();
  });
}

}  // namespace gradsum
