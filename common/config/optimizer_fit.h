#pragma once

#include <absl/status/status.h>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// Refuses an optimizer that can't take a table's sparse gradients, or a parameter's dense ones.
absl::Status CheckOptimizerFits(const v1::Job& job, const v1::Schema& schema);

}  // namespace gradsum
