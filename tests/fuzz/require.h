#pragma once

#include <cstdio>
#include <cstdlib>

namespace gradsum::test {

// libFuzzer keeps the input of a run that aborts.
inline void Require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

}  // namespace gradsum::test
