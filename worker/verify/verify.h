#pragma once

#include <ostream>

#include <absl/status/status.h>

#include "worker/model/task_runner.h"

namespace gradsum {

// Runs a few batches whole and split, and writes a report on how each loss, metric and gradient
// differs. Fails if a run could give a wrong result or be stopped. Throws if the task fails on a
// whole batch.
absl::Status VerifySplitting(TaskRunner& runner, std::ostream& report);

}  // namespace gradsum
