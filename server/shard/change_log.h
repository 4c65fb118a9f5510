#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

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

}  // namespace gradsum
