#include "server/shard/row_optimizer.h"

#include <cmath>

namespace gradsum {
namespace {

double StepSize(const Rule& rule, double lr_factor, int64_t step) {
  const v1::Hyperparameters& s = *rule.settings;
  const double lr = s.lr() * lr_factor;
  if (rule.algorithm == v1::ALGORITHM_SPARSE_ADAM) {
    return lr * std::sqrt(1 - std::pow(s.beta2(), step)) / (1 - std::pow(s.beta1(), step));
  }
  return lr / (1 + static_cast<double>(step - 1) * s.lr_decay());
}

}  // namespace

RowOptimizer::RowOptimizer(const Rule& rule, double lr_factor, double scale, int64_t step)
    : algorithm_(rule.algorithm),
      scale_(static_cast<float>(rule.settings->maximize() ? -scale : scale)),
      step_size_(static_cast<float>(StepSize(rule, lr_factor, step))),
      eps_(static_cast<float>(rule.settings->eps())),
      mean_gain_(static_cast<float>(1 - rule.settings->beta1())),
      square_gain_(static_cast<float>(1 - rule.settings->beta2())) {}

void RowOptimizer::Update(float* row, const float* gradient, int64_t width) const {
  if (algorithm_ == v1::ALGORITHM_SPARSE_ADAM) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const float g = scale_ * gradient[i];
      const float mean = row[width + i] += mean_gain_ * (g - row[width + i]);
      const float square = row[2 * width + i] += square_gain_ * (g * g - row[2 * width + i]);
      row[i] -= step_size_ * (mean / (std::sqrt(square) + eps_));
    }
    return;
  }
  if (algorithm_ == v1::ALGORITHM_ADAGRAD) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const float g = scale_ * gradient[i];
      const float sum = row[width + i] += g * g;
      row[i] -= step_size_ * (g / (std::sqrt(sum) + eps_));
    }
    return;
  }
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) row[i] -= step_size_ * (scale_ * gradient[i]);
}

}  // namespace gradsum
