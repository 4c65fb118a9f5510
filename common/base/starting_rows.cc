#include "common/base/starting_rows.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/base/random.h"

namespace gradsum {

// Box-Muller, on two 24-bit fields of one hash.
void StartingRows::Fill(int64_t row, float* values) const {
  if (row == padding_row || std == 0) return void(std::fill_n(values, width, 0.0F));
  constexpr float kUnit = 0x1p-24F;
  const uint64_t state = DeriveSeed(seed, SeedUse::kRow, {row});
  for (int64_t i = 0; i < width; i += 2) {
    const uint64_t bits = Mix(state + i / 2);
    const float radius = static_cast<float>(std) *
                         std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * kUnit));
    const float angle = 2 * std::numbers::pi_v<float> * kUnit * static_cast<float>(bits & 0xffffff);
    const float cosine = std::cos(angle);
    const float sine = std::sin(angle);
    values[i] = radius * cosine;
    if (i + 1 < width) values[i + 1] = radius * sine;
  }
}

}  // namespace gradsum
