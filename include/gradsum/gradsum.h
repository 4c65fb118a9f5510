#pragma once

// All that a program with its own tasks needs. These headers and the ones they include are
// installed, so none of them may include gRPC, Protobuf or CLI11.

#include "cli/gradsum_main.h"       // IWYU pragma: export
#include "worker/task/embedding.h"  // IWYU pragma: export
#include "worker/task/registry.h"   // IWYU pragma: export
#include "worker/task/task.h"       // IWYU pragma: export
#include "worker/worker_command.h"  // IWYU pragma: export
