#pragma once

#include <algorithm>
#include <cstdint>

#include "common/layout/placement.h"

namespace gradsum {

// A table is cut into blocks of consecutive rows. Blocks are numbered on from the last chunk.
struct TableLayout {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t block_rows = 1;
  int64_t first_block = 0;
  Placement placement;

  int64_t end_block() const { return first_block + (rows + block_rows - 1) / block_rows; }
  int64_t row_bytes() const { return width * int64_t{sizeof(float)}; }

  int64_t BlockOf(int64_t row) const { return first_block + row / block_rows; }
  int64_t FirstRowOf(int64_t block) const { return (block - first_block) * block_rows; }
  int64_t EndRowOf(int64_t block) const { return std::min(FirstRowOf(block + 1), rows); }

  int ShardOf(int64_t row) const { return placement.ShardOf(BlockOf(row)); }
  int64_t BlocksOn(int shard) const {
    return placement.CountOn(shard, end_block()) - placement.CountOn(shard, first_block);
  }
  // The index of the row's block, and of the row, within their shard's part of this table.
  int64_t LocalBlock(int64_t row) const { return placement.LocalIndex(row / block_rows); }
  int64_t LocalRow(int64_t row) const { return LocalBlock(row) * block_rows + row % block_rows; }
};

}  // namespace gradsum
