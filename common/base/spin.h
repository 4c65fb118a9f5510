#pragma once

#include <thread>

#include <absl/time/clock.h>

namespace gradsum {

// Tries `is_done` for a short while without sleeping, though any other thread may have the core. A
// step may wait hundreds of times for a fraction of a millisecond. A thread that slept each time
// would wake late, and often on a core whose caches are cold.
template <typename IsDone>
bool SpinUntil(const IsDone& is_done) {
  const absl::Time end = absl::Now() + absl::Milliseconds(2);
  while (!is_done()) {
    if (absl::Now() > end) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace gradsum
