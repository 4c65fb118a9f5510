#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/status/status.h>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

using NameSet = std::set<std::string>;

// What some calls of a task's step came to, added up as in training.
struct Measurement {
  // A term that no call returned has a total and a count of 0.
  v1::Term Loss(const std::string& name) const;
  double Value(const std::string& name) const;

  // If a call failed, the error and that call's size. The rest is then incomplete.
  absl::Status status;
  int64_t failed_size = 0;

  v1::Report sum;
  std::vector<v1::Report> calls;
  NameSet scalar_losses;
  // Of each trained parameter, if they were asked for. Undefined stands for zero.
  std::vector<at::Tensor> gradients;
};

// How far the split's value is from the whole's, for each loss that is finite in the whole.
std::map<std::string, double> LossDifferences(const Measurement& whole, const Measurement& split);

// The same for each parameter's gradient, by its norm. NaN where the whole's is not finite.
std::vector<double> GradientDifferences(const Measurement& whole, const Measurement& split);

}  // namespace gradsum
