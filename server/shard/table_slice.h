#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "common/config/parameter_groups.h"
#include "common/layout/table_layout.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/shard.pb.h"
#include "server/shard/row_sum.h"

namespace gradsum {

// Which rows of a table its latest versions changed.
class ChangeLog {
 public:
  // Beyond the last version, it forgets all but about `most_rows`.
  explicit ChangeLog(int64_t most_rows) : most_rows_(most_rows) {}

  void Note(uint64_t version, std::vector<int64_t> rows) {
    if (rows.empty()) return;
    for (; rows_ > most_rows_; entries_.pop_front()) {
      forgotten_ = entries_.front().version;
      rows_ -= std::ssize(entries_.front().rows);
    }
    rows_ += std::ssize(rows);
    std::ranges::sort(rows);
    entries_.push_back({version, std::move(rows)});
  }

  // Sorted, and each once. Nothing if it doesn't know, as for version 0.
  std::optional<std::vector<int64_t>> ChangedAfter(uint64_t version) const {
    if (version == 0 || version < forgotten_) return std::nullopt;
    std::vector<int64_t> rows;
    for (auto entry = entries_.rbegin(); entry != entries_.rend() && entry->version > version;
         ++entry) {
      rows.insert(rows.end(), entry->rows.begin(), entry->rows.end());
    }
    // Most workers lack only the last version.
    if (!std::ranges::is_sorted(rows)) std::ranges::sort(rows);
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
    return rows;
  }

 private:
  struct Entry {
    uint64_t version = 0;
    std::vector<int64_t> rows;
  };

  int64_t most_rows_;
  std::deque<Entry> entries_;
  int64_t rows_ = 0;
  uint64_t forgotten_ = 0;
};

// One shard's rows of one table, with their optimizer state, in one version and in host memory.
// All rows and blocks that are passed in must be its own.
class TableSlice {
 public:
  // `optimizer` must outlive it.
  TableSlice(const v1::ShardSetup& setup, const v1::Optimizer& optimizer, int index,
             const TableLayout& layout);

  bool frozen() const { return frozen_; }
  bool Owns(int64_t row) const {
    return row >= 0 && row < layout_.rows && layout_.ShardOf(row) == shard_;
  }
  // The weights and each state array.
  int64_t arrays() const { return arrays_; }

  // `values` has the block's weights, and then none or all of its state arrays.
  void SetBlock(int64_t block, const std::string& values, int64_t steps);

  void Update(uint64_t version, RowSum::OfTable gradient, double lr_factor, double scale);

  std::string Weights(absl::Span<const int64_t> rows) const;
  // Up to `most` of the rows from `first` on that have changed after version `since`, in order.
  std::vector<int64_t> Changed(uint64_t since, int64_t first, int64_t most) const;

  // While a block is held, a row of it is copied aside before it changes. So a checkpoint costs the
  // memory of the rows that are touched before it has read them.
  void Hold(bool held);
  // Once for each block. Nothing if it isn't held.
  std::optional<v1::ChunkState> ReadHeld(int64_t block);

 private:
  float* At(int64_t row) const { return &values_[layout_.LocalRow(row) * stride_]; }
  void Prefetch(absl::Span<const int64_t> rows, size_t current) const;

  const TableLayout layout_;
  const int shard_;
  const Rule rule_;
  const bool frozen_;
  const int64_t arrays_;
  const int64_t stride_;
  // Each row's weights lie next to its state, so that an update misses the cache once.
  const std::unique_ptr<float[]> values_;
  int64_t steps_ = 0;
  // Only if workers have copies.
  std::optional<ChangeLog> changes_;

  std::vector<bool> held_;
  int64_t held_steps_ = 0;
  absl::flat_hash_map<int64_t, std::vector<float>> set_aside_;
};

}  // namespace gradsum
