#pragma once

#include "common/flags/command.h"
#include "worker/task/registry.h"

// Each function makes `app` one of the subcommands of `gradsum`.

namespace gradsum {

Action DefineInitCommand(CLI::App& app);
Action DefineTrainCommand(CLI::App& app, const TaskRegistry& tasks);
Action DefineStatusCommand(CLI::App& app);
Action DefineExportCommand(CLI::App& app, const TaskRegistry& tasks);

// These two run a job's task on one device, with no server.
Action DefineVerifyCommand(CLI::App& app, const TaskRegistry& tasks);
Action DefineEvalCommand(CLI::App& app, const TaskRegistry& tasks);

}  // namespace gradsum
