#pragma once

#include <cstdint>

namespace gradsum {

// How the rows of a table on the shards start: normally distributed, and as a function of nothing
// but these and the row's number.
struct StartingRows {
  int64_t width = 0;
  uint64_t seed = 0;
  double std = 1;
  // It is all zeros. -1 for none.
  int64_t padding_row = -1;

  // Writes `width` floats.
  void Fill(int64_t row, float* values) const;
};

}  // namespace gradsum
