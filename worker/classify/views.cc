#include "worker/classify/views.h"

#include <algorithm>
#include <cmath>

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

}  // namespace gradsum
