#pragma once

#include <cstdint>

#include "common/config/parameter_groups.h"

// The usual optimizers for the CPU, as one pass from one version to the next. ATen's work in place,
// so they need a copy first, which takes longer than they do.

namespace gradsum {

// True for SGD, and for Adam and AdamW without amsgrad.
bool HasOnePass(const Rule& rule);

// Some weights and, each `stride` floats further on, their state arrays in StateNames' order.
struct OnePassSlice {
  const float* gradient = nullptr;
  const float* current = nullptr;
  float* next = nullptr;
  int64_t size = 0;
  int64_t stride = 0;
};

// As ApplyOptimizer. It gives the same bits on every processor.
void ApplyInOnePass(const Rule& rule, double lr_factor, int64_t step, const OnePassSlice& slice);

}  // namespace gradsum
