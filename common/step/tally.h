#pragma once

#include <absl/status/status.h>

#include "gradsum/v1/step.pb.h"

// The arithmetic that makes shares add up to the whole batch. Passes on a device, devices in a
// worker and workers in a job are all added with these functions, in the batch's order.

namespace gradsum {

// What a term's total is multiplied by when the whole batch's count is `count`.
double TermScale(const v1::Term& term, double count);

// The unweighted value of a term that has been added up over the whole batch.
double TermValue(const v1::Term& term);

// The weighted sum of the losses' values.
double TotalLoss(const v1::Report& report);

// Adds the next share to `sum`. Groups' running statistics are averaged, and any other buffer keeps
// the value of the first share that has samples.
// Fails if the two disagree on a term's settings.
absl::Status AddReport(v1::Report& sum, const v1::Report& share);

}  // namespace gradsum
