#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>

#include <absl/time/time.h>

// Unlike std::atomic's wait, these work between processes, and have a timeout.

namespace gradsum {

// Sleeps unless `word` has changed from `seen`. It may return early.
inline void AwaitChange(const std::atomic<uint32_t>& word, uint32_t seen, absl::Duration timeout) {
  const timespec longest = absl::ToTimespec(timeout);
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &longest);
}

inline void AnnounceChange(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

}  // namespace gradsum
