#pragma once

#include <absl/status/status.h>

#include "server/coordinator/run_state.h"

namespace gradsum {

// Whether `state` ends a job with these settings. State from another rule never does.
bool HasRunOutOfPatience(const v1::EarlyStop& settings, const v1::EarlyStopState& state);

// Counts an evaluation in run.early_stop. If that ends the job, sets run.stopped and tells the user
// why. kInvalidArgument, with the choices, if the record lacks the rule's key.
absl::Status ApplyEarlyStop(RunState& run, const Record& evaluation);

}  // namespace gradsum
