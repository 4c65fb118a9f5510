#pragma once

#include "worker/task/registry.h"

namespace gradsum::test {

// Adds `tagger`, which has every kind of loss term and parameter, and `regression`, a plain task
// whose Knobs plant faults.
void AddTestTasks(TaskRegistry& tasks);

}  // namespace gradsum::test
