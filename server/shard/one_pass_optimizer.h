#pragma once

#include <cstdint>

#include "gradsum/v1/job.pb.h"

// The usual optimizers for the CPU, as one pass from one version to the next. ATen's work in place,
// so they need a copy first, which takes longer than they do.

namespace gradsum {

// True for SGD, and for Adam and AdamW without amsgrad.
bool HasOnePass(v1::Algorithm algorithm, const v1::Hyperparameters& settings);

// Some weights and, each `stride` floats further on, their state arrays in StateNames' order.
struct OnePassSlice {
  const float* gradient = nullptr;
  const float* current = nullptr;
  float* next = nullptr;
  int64_t size = 0;
  int64_t stride = 0;
};

// As ApplyOptimizer. It gives the same bits on every processor.
void ApplyInOnePass(v1::Algorithm algorithm, const v1::Hyperparameters& settings, double lr_factor,
                    int64_t step, const OnePassSlice& slice);

}  // namespace gradsum
