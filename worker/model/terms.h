#pragma once

#include <functional>
#include <string>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/step.pb.h"
#include "worker/task/workload.h"

// From a step's result to the scalars that leave the device, and to the loss that backward starts
// from. All throw, and wait for a GPU at most once.

namespace gradsum {

// The count of each loss but a Sum, and the divisor of each of the mean losses that it called.
CountsByName ReadCounts(const StepResult& output);

// This share's part of the whole batch's loss, given the whole batch's counts. The parts' gradients
// add up to the batch's. Undefined if no term carries a gradient.
at::Tensor ShareOfLoss(const StepResult& output, const CountsByName& batch);

// The totals, counts and settings of the losses and metrics, and the divisors.
v1::Report ReadReport(const StepResult& output);

// A report that may have to wait for the GPU. It calls nothing of the task's, so any thread may
// call it.
using PendingReport = std::function<v1::Report()>;
// ReadReport, with the values as they are now, and with no wait until the result is called.
PendingReport StartReport(const StepResult& output);

// As StartReport, for any numbers.
std::function<std::vector<double>()> StartReading(const std::vector<Number>& numbers);

// Checks that the counts that `source` announced are those that the step then returned. `source`
// may leave out the divisors.
void CheckCounts(const CountsByName& announced, const v1::Report& report,
                 const std::string& source = "the task's counts method");

}  // namespace gradsum
