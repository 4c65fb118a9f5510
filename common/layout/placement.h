#pragma once

#include <cstdint>

namespace gradsum {

// Says which shard has which part. A part is a chunk or a block of a table, and parts go to the
// shards in turn, so that a run of them keeps every shard's link busy.
class Placement {
 public:
  explicit Placement(int shards = 1) : shards_(shards) {}

  int shards() const { return shards_; }
  int ShardOf(int64_t part) const { return static_cast<int>(part % shards_); }

  // A shard numbers its own parts from 0. These two convert between that index and the part.
  int64_t LocalIndex(int64_t part) const { return part / shards_; }
  int64_t PartAt(int shard, int64_t index) const { return index * shards_ + shard; }

  // How many of the parts before `end` the shard has.
  int64_t CountOn(int shard, int64_t end) const { return (end - shard + shards_ - 1) / shards_; }
  // The shard's first part from `part` on.
  int64_t NextOn(int shard, int64_t part) const { return PartAt(shard, CountOn(shard, part)); }

 private:
  int shards_;
};

}  // namespace gradsum
