#pragma once

#include <algorithm>
#include <cstdint>

namespace gradsum {

// A table is cut into blocks of consecutive rows. Blocks are numbered on from the last chunk, and
// are dealt to the shards in the same way.
struct TableLayout {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t block_rows = 1;
  int64_t first_block = 0;
  int shards = 1;

  int64_t end_block() const { return first_block + (rows + block_rows - 1) / block_rows; }
  int64_t row_bytes() const { return width * int64_t{sizeof(float)}; }

  int64_t BlockOf(int64_t row) const { return first_block + row / block_rows; }
  int64_t FirstRowOf(int64_t block) const { return (block - first_block) * block_rows; }
  int64_t EndRowOf(int64_t block) const { return std::min(FirstRowOf(block + 1), rows); }

  int ShardOf(int64_t row) const { return static_cast<int>(BlockOf(row) % shards); }
  // The shard's first block from `block` on, which may be past the end.
  int64_t NextBlockOn(int shard, int64_t block) const {
    return block + (shard - block % shards + shards) % shards;
  }
  int64_t BlocksOn(int shard) const {
    return (end_block() - NextBlockOn(shard, first_block) + shards - 1) / shards;
  }
  // Its place among the rows that its shard has of this table.
  int64_t PlaceInShard(int64_t row) const {
    return row / block_rows / shards * block_rows + row % block_rows;
  }
};

}  // namespace gradsum
