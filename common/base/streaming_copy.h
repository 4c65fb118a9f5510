#pragma once

#include "common/base/fragments.h"

namespace gradsum {

// Copies to memory that won't be read soon. Unlike memcpy, it doesn't first load that memory into
// the cache, which about halves the time. `to` has room for all of `from`.
void StreamingCopy(const Fragments& from, std::byte* to);

}  // namespace gradsum
