#include "common/base/streaming_copy.h"

#include <algorithm>
#include <cstdint>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace gradsum {

void StreamingCopy(const Fragments& from, std::byte* to) {
  for (Bytes rest : from) {
#ifdef __x86_64__
    constexpr size_t kLine = 64;
    const size_t head = std::min(rest.size(), -reinterpret_cast<uintptr_t>(to) % kLine);
    to = std::copy_n(rest.data(), head, to);
    for (rest.remove_prefix(head); rest.size() >= kLine; rest.remove_prefix(kLine), to += kLine) {
      const auto* source = reinterpret_cast<const __m128i*>(rest.data());
#pragma GCC unroll 4
      for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, _mm_loadu_si128(source + i));
      }
    }
#endif
    to = std::ranges::copy(rest, to).out;
  }
#ifdef __x86_64__
  // No lock or atomic orders such stores.
  _mm_sfence();
#endif
}

}  // namespace gradsum
