#pragma once

#include "worker/task/registry.h"

namespace gradsum {

// The `gradsum` command, able to run `tasks` beside the built-in ones. Returns the exit code.
int GradsumMain(int argc, char** argv, const TaskRegistry& tasks = {});

}  // namespace gradsum
