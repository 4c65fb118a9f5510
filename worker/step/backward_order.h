#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "worker/task/workload.h"

namespace gradsum {

// Runs `forward` and backward once, and returns the parameters' indices in the order in which
// their gradients were finished. Those that got none come last. Leaves no gradient behind.
//
// The order decides only how much of the push overlaps backward, so a pass that throws is no error:
// the first real step will report it, or the task can't take so few samples.
std::vector<int> LearnBackwardOrder(const std::vector<at::Tensor>& parameters,
                                    const std::function<StepResult()>& forward,
                                    const std::function<void(const at::Tensor&)>& backward);

}  // namespace gradsum
