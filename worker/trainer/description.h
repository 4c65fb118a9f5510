#pragma once

#include "gradsum/v1/model.pb.h"
#include "worker/model/task_runner.h"
#include "worker/verify/study.h"

namespace gradsum {

// The task's data, sources and model, with the parameters in the order that a trial pass finishes
// them. Throws.
v1::Description DescribeTask(TaskRunner& runner, TaskStudy& study);

}  // namespace gradsum
