#pragma once

#include <cstdint>

#include "common/config/parameter_groups.h"

namespace gradsum {

// A table's `step`th step, from 1, as torch.optim's SGD, Adagrad or SparseAdam takes it on a sparse
// gradient that has been multiplied by `scale`.
class RowOptimizer {
 public:
  RowOptimizer(const Rule& rule, double lr_factor, double scale, int64_t step);

  // `row` has the weights, and then as much of each state array, in StateNames' order.
  void Update(float* row, const float* gradient, int64_t width) const;

 private:
  v1::Algorithm algorithm_;
  float scale_;
  float step_size_;
  float eps_;
  float mean_gain_;
  float square_gain_;
};

}  // namespace gradsum
