#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/statusor.h>

#include "common/layout/extent.h"
#include "common/layout/table_layout.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// The part of one tensor that lies in an extent.
struct Segment {
  int tensor = 0;
  int64_t offset_in_tensor = 0;
  int64_t offset_in_extent = 0;
  int64_t size = 0;

  bool operator==(const Segment&) const = default;
};

// Parameters lie end to end in one flat array, in the schema's order. The array is cut into equal
// chunks, whatever the tensors' bounds, so that a huge tensor can span all shards.
//
// A complex number takes two places. Tables are not in that array. A "part" is a chunk or a block
// of a table.
class Layout {
 public:
  static constexpr int64_t kMaxChunkSize = int64_t{1} << 23;

  // Refuses a partition whose sizes are negative or would overflow.
  static absl::StatusOr<Layout> Create(const v1::Partition& partition);

  int64_t size() const { return offsets_.back(); }
  int tensors() const { return static_cast<int>(offsets_.size()) - 1; }
  Extent Tensor(int tensor) const;

  int64_t chunk_size() const { return chunk_size_; }
  int64_t chunks() const { return (size() + chunk_size_ - 1) / chunk_size_; }
  Extent Chunk(int64_t chunk) const;

  const Placement& placement() const { return placement_; }
  int shards() const { return placement_.shards(); }
  // A tiny model leaves some shards with no chunk.
  int64_t ChunksOn(int shard) const { return placement_.CountOn(shard, chunks()); }
  // How many of the first shards have a chunk, and how many have any part.
  int ShardsWithChunks() const;
  int ShardsInUse() const;

  const std::vector<TableLayout>& tables() const { return tables_; }
  int TableOf(int64_t block) const;
  bool HasRowsOn(int shard) const;

  int64_t parts() const { return tables_.empty() ? chunks() : tables_.back().end_block(); }
  // The first part that the shards keep from step to step. The later ones are kept too.
  int64_t first_stored_part() const { return sums_only_ ? chunks() : 0; }
  // As in v1::Partition.
  bool sums_only() const { return sums_only_; }
  bool holds_doubles() const { return holds_doubles_; }

  // A table's block has one segment, whose `tensor` is an index into ShardedTensors.
  std::vector<Segment> SegmentsOf(int64_t part) const;
  // In floats.
  int64_t SizeOf(int64_t part) const;

  // In order. Tensors with no elements have no segments.
  std::vector<Segment> Segments(Extent extent) const;

  // Cuts the array into runs of whole chunks of about `bucket_size` floats. Each run but the last
  // has a whole number of chunks for each of `devices`.
  std::vector<Extent> Buckets(int64_t bucket_size, int devices = 1) const;

 private:
  Layout() = default;

  std::vector<int64_t> offsets_ = {0};
  std::vector<TableLayout> tables_;
  int64_t chunk_size_ = 1;
  Placement placement_;
  bool sums_only_ = false;
  bool holds_doubles_ = false;
};

// The parameters, then the tables.
std::vector<v1::TensorSpec> ShardedTensors(const v1::Schema& schema);

// Partitions `schema` into chunks of at most `max_chunk_size` that load the shards evenly. Their
// size is then rounded up to a multiple of `granule`.
absl::StatusOr<v1::Partition> PartitionEvenly(const v1::Schema& schema, int shards,
                                              int64_t max_chunk_size, int64_t granule = 1,
                                              bool holds_doubles = false);

}  // namespace gradsum
