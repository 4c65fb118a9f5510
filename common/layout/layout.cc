#include "common/layout/layout.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/layout/tensor_spec.h"

namespace gradsum {
namespace {

// Far beyond any model, and far enough below 2^63 that byte offsets can't overflow.
constexpr double kMaxElements = 1e13;

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Specs>
absl::Status CheckSpecs(const Specs& specs) {
  double total = 0;
  for (const v1::TensorSpec& spec : specs) {
    double elements = 1;
    for (const int64_t extent : spec.shape()) {
      if (extent < 0) return absl::OutOfRangeError("a tensor has a negative size");
      elements *= static_cast<double>(std::max<int64_t>(extent, 1));
    }
    total += elements;
    if (total > kMaxElements) return absl::OutOfRangeError("the model is too large");
    if (spec.names().empty() || ElementBytes(spec.dtype()) == 0) {
      return absl::OutOfRangeError("a tensor has no name or no known type");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Layout> Layout::Create(const v1::Partition& partition) {
  if (partition.shards() < 1 || partition.chunk_size() < 1 ||
      partition.chunk_size() > kMaxChunkSize) {
    return absl::OutOfRangeError("the shard count or chunk size is out of range");
  }
  GRADSUM_RETURN_IF_ERROR(CheckSpecs(ShardedTensors(partition.schema())));
  GRADSUM_RETURN_IF_ERROR(CheckSpecs(partition.schema().untrained()));
  Layout layout;
  layout.placement_ = Placement(partition.shards());
  layout.chunk_size_ = partition.chunk_size();
  layout.sums_only_ = partition.sums_only();
  layout.holds_doubles_ = partition.holds_doubles();
  for (const v1::TensorSpec& spec : partition.schema().parameters()) {
    const int64_t numbers = ElementCount(spec) * (spec.dtype() == v1::DTYPE_C64 ? 2 : 1);
    layout.offsets_.push_back(layout.size() + numbers * (partition.holds_doubles() ? 2 : 1));
  }
  for (const v1::Table& table : partition.schema().tables()) {
    const auto& shape = table.tensor().shape();
    if (shape.size() != 2 || shape[0] < 1 || shape[1] < 1 || shape[1] > kMaxChunkSize ||
        partition.block_size() > kMaxChunkSize) {
      return absl::OutOfRangeError("a table's shape or block size is out of range");
    }
    const int64_t block_rows = std::clamp<int64_t>(partition.block_size() / shape[1], 1, shape[0]);
    layout.tables_.push_back({shape[0], shape[1], block_rows, layout.parts(), layout.placement_});
  }
  return layout;
}

Extent Layout::Tensor(int tensor) const {
  return {offsets_[tensor], offsets_[tensor + 1] - offsets_[tensor]};
}

Extent Layout::Chunk(int64_t chunk) const {
  const int64_t begin = chunk * chunk_size_;
  return {begin, std::min(chunk_size_, size() - begin)};
}

int Layout::ShardsWithChunks() const {
  return static_cast<int>(std::min<int64_t>(shards(), chunks()));
}

int Layout::ShardsInUse() const { return static_cast<int>(std::min<int64_t>(shards(), parts())); }

int Layout::TableOf(int64_t block) const {
  return static_cast<int>(std::ranges::upper_bound(tables_, block, {}, &TableLayout::end_block) -
                          tables_.begin());
}

bool Layout::HasRowsOn(int shard) const {
  return std::ranges::any_of(tables_, [&](const TableLayout& t) { return t.BlocksOn(shard) > 0; });
}

std::vector<Segment> Layout::SegmentsOf(int64_t part) const {
  if (part < chunks()) return Segments(Chunk(part));
  const int index = TableOf(part);
  const TableLayout& table = tables_[index];
  return {{tensors() + index, table.FirstRowOf(part) * table.width, 0, SizeOf(part)}};
}

int64_t Layout::SizeOf(int64_t part) const {
  if (part < chunks()) return Chunk(part).size;
  const TableLayout& table = tables_[TableOf(part)];
  return (table.EndRowOf(part) - table.FirstRowOf(part)) * table.width;
}

std::vector<Segment> Layout::Segments(Extent extent) const {
  std::vector<Segment> segments;
  auto tensor =
      static_cast<int>(std::ranges::upper_bound(offsets_, extent.begin) - offsets_.begin() - 1);
  for (; tensor < tensors() && offsets_[tensor] < extent.end(); ++tensor) {
    const int64_t begin = std::max(offsets_[tensor], extent.begin);
    const int64_t end = std::min(offsets_[tensor + 1], extent.end());
    if (end == begin) continue;
    segments.push_back({tensor, begin - offsets_[tensor], begin - extent.begin, end - begin});
  }
  return segments;
}

std::vector<Extent> Layout::Buckets(int64_t bucket_size, int devices) const {
  const int64_t unit = devices * chunk_size_;
  const int64_t stride = std::max<int64_t>(bucket_size / unit, 1) * unit;
  std::vector<Extent> buckets;
  for (int64_t begin = 0; begin < size(); begin += stride) {
    buckets.push_back({begin, std::min(stride, size() - begin)});
  }
  return buckets;
}

std::vector<v1::TensorSpec> ShardedTensors(const v1::Schema& schema) {
  std::vector<v1::TensorSpec> tensors(schema.parameters().begin(), schema.parameters().end());
  for (const v1::Table& table : schema.tables()) tensors.push_back(table.tensor());
  return tensors;
}

absl::StatusOr<v1::Partition> PartitionEvenly(const v1::Schema& schema, int shards,
                                              int64_t max_chunk_size, int64_t granule,
                                              bool holds_doubles) {
  v1::Partition partition;
  *partition.mutable_schema() = schema;
  partition.set_shards(shards);
  partition.set_holds_doubles(holds_doubles);
  if (holds_doubles) granule *= 2;
  partition.set_chunk_size(max_chunk_size);
  partition.set_block_size(max_chunk_size);
  GRADSUM_ASSIGN_OR_RETURN(const Layout coarse, Layout::Create(partition));
  if (coarse.size() == 0) {
    if (!std::ranges::all_of(schema.tables(), &v1::Table::frozen)) return partition;
    return BadInput("the model has no parameter that requires a gradient");
  }
  constexpr int64_t kCacheLine = 16;
  const int64_t chunks = DivideUp(coarse.chunks(), shards) * shards;
  const int64_t even = DivideUp(DivideUp(coarse.size(), chunks), kCacheLine) * kCacheLine;
  partition.set_chunk_size(DivideUp(std::min(even, max_chunk_size), granule) * granule);
  return partition;
}

}  // namespace gradsum
