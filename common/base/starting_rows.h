#pragma once

#include <cstdint>

namespace gradsum {

// The starting values of a table on the shards. A row is normally distributed, and depends only on
// these fields and the row's number.
struct StartingRows {
  int64_t width = 0;
  uint64_t seed = 0;
  double std = 1;
  // The row that starts as all zeros, or -1 for none.
  int64_t padding_row = -1;

  // Writes `width` floats.
  void Fill(int64_t row, float* values) const;
};

}  // namespace gradsum
