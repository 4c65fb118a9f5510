#pragma once

#include <map>
#include <string>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/step.pb.h"
#include "worker/task/output.h"

// From a task's Output to the scalars that leave the device, and to the loss that backward starts
// from. All throw, and wait for a GPU at most once.

namespace gradsum {

using CountsByName = std::map<std::string, double>;

// The count of each Mean among the losses.
CountsByName ReadCounts(const Output& output);

// This share's part of the whole batch's loss, given the whole batch's counts. The parts' gradients
// add up to the batch's. Undefined if no term carries a gradient.
at::Tensor ShareOfLoss(const Output& output, const v1::Counts& batch);

// The totals, counts and settings of the losses and metrics.
v1::Report ReadReport(const Output& output);

// Checks that what Task::Counts announced is what Task::Step then returned.
void CheckCounts(const CountsByName& announced, const v1::Report& report);

}  // namespace gradsum
