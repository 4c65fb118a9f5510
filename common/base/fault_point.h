#pragma once

#include <atomic>

namespace gradsum {

// Null except in the tests' own program, which kills or freezes itself at a chosen point.
inline std::atomic<void (*)(const char* name)> fault_hook = nullptr;

// Names a moment at which a process must be able to die without changing the job's result.
inline void FaultPoint(const char* name) {
  if (const auto hook = fault_hook.load(std::memory_order_relaxed)) hook(name);
}

}  // namespace gradsum
