#include "worker/classify/views.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "common/base/random.h"

namespace gradsum {
namespace {

constexpr double kMinAreaFraction = 0.08;
constexpr double kMaxAspect = 4.0 / 3;
constexpr int kCropAttempts = 10;

// The standard distributions differ between libraries, and workers must agree.
class Draws {
 public:
  explicit Draws(uint64_t seed) : state_(seed) {}

  int64_t Below(int64_t end) { return static_cast<int64_t>(Next() % end); }

  double Between(double low, double high) {
    return std::lerp(low, high, static_cast<double>(Next() >> 11) * 0x1p-53);
  }

 private:
  uint64_t Next() { return state_ = Mix(state_); }

  uint64_t state_;
};

// Sends halves to the even neighbour, as Python does.
int64_t Round(double value) { return std::lrint(value); }

Box RandomBox(Dimensions image, Draws& draws) {
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double area = image.height * image.width * draws.Between(kMinAreaFraction, 1);
    const double aspect = std::pow(kMaxAspect, draws.Between(-1, 1));
    const int64_t height = Round(std::sqrt(area / aspect));
    const int64_t width = Round(std::sqrt(area * aspect));
    if (height < 1 || height > image.height || width < 1 || width > image.width) continue;
    return {.top = draws.Below(image.height - height + 1),
            .left = draws.Below(image.width - width + 1),
            .size = {.height = height, .width = width}};
  }
  // Few boxes fit a long thin image, so take the largest central one.
  const int64_t height = std::min(image.height, Round(image.width * kMaxAspect));
  const int64_t width = std::min(image.width, Round(image.height * kMaxAspect));
  return {.top = (image.height - height) / 2,
          .left = (image.width - width) / 2,
          .size = {.height = height, .width = width}};
}

// Weights are fixed-point numbers, with room in 32 bits for a byte times their sum.
constexpr int kFractionBits = 22;
constexpr int32_t kOne = 1 << kFractionBits;

uint8_t RoundToByte(int32_t sum) { return std::min((sum + kOne / 2) >> kFractionBits, 255); }

// One output pixel along an axis, as a weighted sum of consecutive input pixels.
struct Filter {
  int64_t first = 0;
  std::vector<int32_t> weights;
};

// A triangle, widened when shrinking so that every input pixel counts.
Filter TriangleFilter(int64_t inputs, int64_t outputs, int64_t output) {
  const double scale = static_cast<double>(inputs) / static_cast<double>(outputs);
  const double radius = std::max(scale, 1.0);
  const double centre = (static_cast<double>(output) + 0.5) * scale;
  const int64_t first = std::max<int64_t>(std::lround(centre - radius), 0);
  const int64_t end = std::min<int64_t>(std::lround(centre + radius), inputs);
  const auto height = [&](int64_t input) {
    return std::max(1 - std::abs(static_cast<double>(input) + 0.5 - centre) / radius, 0.0);
  };

  double total = 0;
  for (int64_t input = first; input < end; ++input) total += height(input);
  Filter filter{.first = first, .weights = std::vector<int32_t>(end - first)};
  for (int64_t input = first; input < end; ++input) {
    filter.weights[input - first] = std::lround(height(input) / total * kOne);
  }
  return filter;
}

std::vector<Filter> Filters(int64_t inputs, int64_t outputs, int64_t first_output, int64_t count) {
  std::vector<Filter> filters(count);
  for (int64_t i = 0; i < count; ++i) {
    filters[i] = TriangleFilter(inputs, outputs, first_output + i);
  }
  return filters;
}

void ScaleRow(const uint8_t* input, const std::vector<Filter>& columns, uint8_t* output) {
  for (const Filter& column : columns) {
    std::array<int32_t, kRgbChannels> sums{};
    const uint8_t* value = input + column.first * kRgbChannels;
    for (const int32_t weight : column.weights) {
      for (int32_t& sum : sums) sum += weight * *value++;
    }
    output = std::ranges::transform(sums, output, RoundToByte).out;
  }
}

void BlendRows(const uint8_t* input, int64_t row_bytes, const std::vector<int32_t>& weights,
               uint8_t* output) {
  std::vector<int32_t> sums(row_bytes);
  for (const int32_t weight : weights) {
    for (int32_t& sum : sums) sum += weight * *input++;
  }
  std::ranges::transform(sums, output, RoundToByte);
}

}  // namespace

View CentreView(Dimensions image, int64_t side) {
  const int64_t shorter = std::min(image.height, image.width);
  const int64_t scaled_shorter = side * 8 / 7;
  const Dimensions scaled = {.height = image.height * scaled_shorter / shorter,
                             .width = image.width * scaled_shorter / shorter};
  return {.source = {.size = image},
          .scaled = scaled,
          .window = {.top = Round((scaled.height - side) / 2.0),
                     .left = Round((scaled.width - side) / 2.0),
                     .size = {.height = side, .width = side}}};
}

View RandomView(Dimensions image, int64_t side, uint64_t seed) {
  Draws draws(seed);
  const Dimensions square = {.height = side, .width = side};
  return {.source = RandomBox(image, draws),
          .scaled = square,
          .window = {.size = square},
          .mirrored = draws.Below(2) == 1};
}

RgbImage Render(const RgbImage& image, const View& view) {
  const auto& [source, scaled, window, mirrored] = view;
  const auto [height, width] = window.size;
  const std::vector<Filter> rows = Filters(source.size.height, scaled.height, window.top, height);
  std::vector<Filter> columns = Filters(source.size.width, scaled.width, window.left, width);
  if (mirrored) std::ranges::reverse(columns);

  const int64_t first_row = rows.front().first;
  const int64_t end_row = rows.back().first + std::ssize(rows.back().weights);
  RgbImage scaled_rows = RgbImage::Black({.height = end_row - first_row, .width = width});
  for (int64_t y = first_row; y < end_row; ++y) {
    ScaleRow(image.Row(source.top + y) + source.left * kRgbChannels, columns,
             scaled_rows.Row(y - first_row));
  }

  RgbImage result = RgbImage::Black(window.size);
  for (int64_t y = 0; y < height; ++y) {
    BlendRows(scaled_rows.Row(rows[y].first - first_row), width * kRgbChannels, rows[y].weights,
              result.Row(y));
  }
  return result;
}

}  // namespace gradsum
