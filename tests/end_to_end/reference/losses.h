#pragma once

#include <map>
#include <string>

#include "tests/end_to_end/problems/models.h"

namespace gradsum::test {

struct Forward {
  at::Tensor loss;
  // By their keys in metrics.jsonl.
  std::map<std::string, double> values;
};

// The test tasks' losses as one would write them for a single device, on a whole batch.
Forward TaggerLoss(torch::nn::Module& model, const Fields& batch);
Forward RegressionLoss(torch::nn::Module& model, const Fields& batch);

}  // namespace gradsum::test
