#pragma once

#include <cstdint>

namespace gradsum {

// A run of floats in the flat array of all parameters.
struct Extent {
  int64_t begin = 0;
  int64_t size = 0;

  int64_t end() const { return begin + size; }
  bool operator==(const Extent&) const = default;
};

}  // namespace gradsum
