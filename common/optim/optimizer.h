#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/config/parameter_groups.h"

namespace gradsum {

// Flat slices of parameters that have the same rule and step count. The lists run in parallel.
struct Slices {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::map<std::string, std::vector<at::Tensor>> state;
};

// Takes these parameters' `step`th step, from 1, in place and as torch.optim would. Leaves the
// gradients as they are.
void ApplyOptimizer(const Rule& rule, double lr_factor, int64_t step, const Slices& slices);

}  // namespace gradsum
