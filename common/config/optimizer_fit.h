#pragma once

#include <absl/status/status.h>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// Refuses an optimizer that can't take a table's sparse gradients, or a parameter's dense ones.
// Also refuses a trained table with no optimizer, and a table_optimizer with no trained table.
absl::Status CheckOptimizerFits(const v1::Job& job, const v1::Schema& schema);

}  // namespace gradsum
