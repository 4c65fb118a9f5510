#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "server/metrics/record.h"

namespace gradsum {

// Adds up the workers' reports of one training step. `lr` is only the factor on it, `grad_norm` the
// sample-weighted mean of theirs, and `seconds` end with the last report.
absl::StatusOr<Record> StepRecord(const std::vector<const v1::Report*>& reports);

}  // namespace gradsum
