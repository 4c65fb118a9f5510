#pragma once

#include "worker/task/registry.h"

namespace gradsum {

// Adds the built-in `classify` task. See docs/classify.md.
void AddClassify(TaskRegistry& tasks);

}  // namespace gradsum
