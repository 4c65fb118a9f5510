#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

// What /proc says about processes.
namespace gradsum::test {

// `root`, followed by all its descendants.
std::vector<pid_t> ProcessTree(pid_t root);

// False for a zombie too: a container may have no init that reaps orphans.
bool IsAlive(pid_t pid);

// Resident memory that no file backs. Throws if the process is gone.
int64_t AnonymousKib(pid_t pid);

}  // namespace gradsum::test
