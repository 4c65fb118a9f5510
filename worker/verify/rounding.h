#pragma once

#include <functional>
#include <vector>

#include <ATen/record_function.h>

namespace gradsum {

// The relative differences that rounding alone may cause. Gradients get more room, as rounding can
// put a ReLU's input on the other side of zero.
struct Tolerance {
  double loss = 1e-4;
  double gradient = 5e-3;

  bool is_fp32() const { return loss <= Tolerance().loss; }
};

inline constexpr Tolerance kTf32Tolerance = {.loss = 5e-3, .gradient = 0.1};
inline constexpr Tolerance kHalfTolerance = {.loss = 4e-2, .gradient = 0.25};

// While it lives, fp32 products use neither TF32 nor bf16, which would round away small
// differences.
class FullPrecision {
 public:
  FullPrecision();
  ~FullPrecision();

 private:
  std::vector<std::function<void()>> restore_;
};

// The tolerance for the arithmetic of one operator's call. A task can ask for half precision or
// TF32 itself, whatever the job says.
Tolerance ToleranceFor(const at::RecordFunction& call);

// The difference relative to the largest of `a`, `b` and `magnitude`, the size of their summands.
// Infinite unless both are finite.
double LossDifference(double a, double b, double magnitude = 0);

}  // namespace gradsum
