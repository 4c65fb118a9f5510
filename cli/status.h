#pragma once

#include "common/flags/command.h"

namespace gradsum {

// Makes `app` the status command.
Action DefineStatusCommand(CLI::App& app);

}  // namespace gradsum
