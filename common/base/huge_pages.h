#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace gradsum {

// For a large array that every step streams through. Call it before the memory is first written.
inline void AskForHugePages(void* memory, size_t size) {
  constexpr size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, memory, size) == nullptr) return;
  madvise(memory, size - size % kHugePage, MADV_HUGEPAGE);
}

}  // namespace gradsum
