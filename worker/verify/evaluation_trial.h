#pragma once

#include <cstdint>

#include "worker/verify/study.h"

namespace gradsum {

// Throws what would otherwise show only after the first epoch: that the step fails on `pass_size`
// evaluation samples, or that evaluation lacks the figure that the best checkpoint is chosen by.
void TryEvaluationEarly(TaskRunner& runner, TaskStudy& study, int64_t pass_size);

}  // namespace gradsum
