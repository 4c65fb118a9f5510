#pragma once

#include <absl/status/status.h>

#include "gradsum/v1/step.pb.h"

// The arithmetic that makes shares add up to the whole batch. Passes on a device, devices in a
// worker and workers in a job are all added with these functions, in the batch's order.

namespace gradsum {

// A single number that the task collects for its hooks is added up and checked as a metric whose
// name has this prefix, but is in no record.
inline constexpr char kCollectedPrefix[] = "collected: ";

// What a term's total is multiplied by when the whole batch's count is `count`.
double TermScale(const v1::Term& term, double count);

// The unweighted value of one of the terms of a report that covers the whole batch.
double TermValue(const v1::Term& term, const v1::Report& report);

// The weighted sum of the losses' values.
double TotalLoss(const v1::Report& report);

// Fails if the two have read other samples at the same place.
absl::Status AddStreamNotes(v1::StreamNotes& sum, const v1::StreamNotes& share);

// Adds the next share to `sum`. Fails if the two disagree on a term's settings, a whole-batch loss
// or the stream, or have samples that can't be stacked.
absl::Status AddReport(v1::Report& sum, const v1::Report& share);

// Makes a whole batch's report one whose values AddReport averages with other batches' values, in
// place of pooling their totals and counts. The batch weighs `samples`. Sums still add up.
v1::Report AsBatchValues(const v1::Report& batch, int64_t samples);

}  // namespace gradsum
