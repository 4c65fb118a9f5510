#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// torch.optim's names for the arrays that `optimizer` keeps beside each parameter.
std::vector<std::string> StateNames(const v1::Optimizer& optimizer);
// Those of them that parameters with these settings use.
std::vector<std::string> StateNames(v1::Algorithm algorithm, const v1::Hyperparameters& settings);

// What each element of a state array starts as.
double InitialState(const v1::Hyperparameters& settings);

// Flat slices of parameters that have the same settings and step count. The lists run in parallel.
struct Slices {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::map<std::string, std::vector<at::Tensor>> state;
};

// Takes these parameters' `step`th step, from 1, in place and as torch.optim would. Leaves the
// gradients as they are.
void ApplyOptimizer(v1::Algorithm algorithm, const v1::Hyperparameters& settings, double lr_factor,
                    int64_t step, const Slices& slices);

}  // namespace gradsum
