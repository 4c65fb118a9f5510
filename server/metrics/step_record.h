#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "server/metrics/record.h"

namespace gradsum {

// Adds up the workers' reports of one training step. `lr` is only the factor on the learning rate,
// `grad_norm` is the workers' mean weighted by samples, and `seconds` end with the last report.
absl::StatusOr<Record> StepRecord(const std::vector<const v1::Report*>& reports);

}  // namespace gradsum
