#include "server/shard/table_slice.h"

#include <cstring>

#include "common/base/huge_pages.h"
#include "common/base/starting_rows.h"
#include "common/config/optimizer_state.h"
#include "server/shard/row_optimizer.h"

namespace gradsum {

TableSlice::TableSlice(const v1::ShardSetup& setup, const v1::Optimizer& optimizer, int index,
                       const TableLayout& layout)
    : layout_(layout),
      shard_(setup.index()),
      rule_(RuleFor(optimizer, setup.partition().schema().tables(index).tensor())),
      frozen_(setup.partition().schema().tables(index).frozen()),
      arrays_(1 + std::ssize(StateNames(optimizer, setup.partition().schema().tables(index)))),
      stride_(arrays_ * layout.width),
      values_(std::make_unique_for_overwrite<float[]>(layout.BlocksOn(shard_) * layout.block_rows *
                                                      stride_)),
      held_(layout.BlocksOn(shard_)) {
  const v1::Table& table = setup.partition().schema().tables(index);
  const int64_t rows = layout.BlocksOn(shard_) * layout.block_rows;
  AskForHugePages(values_.get(), rows * stride_ * sizeof(float));
  // A worker that has missed more changes than there are rows may as well get all rows.
  if (!table.remote()) changes_.emplace(rows);
  if (setup.restores()) return;

  const StartingRows start = {layout.width, table.seed(), table.std(), table.padding_row()};
  for (int64_t block = layout.placement.NextOn(shard_, layout.first_block);
       block < layout.end_block(); block = layout.placement.NextOn(shard_, block + 1)) {
    for (int64_t row = layout.FirstRowOf(block); row < layout.EndRowOf(block); ++row) {
      start.Fill(row, At(row));
      std::fill(At(row) + layout.width, At(row) + stride_, static_cast<float>(InitialState(rule_)));
    }
  }
}

void TableSlice::SetBlock(int64_t block, const std::string& values, int64_t steps) {
  const char* next = values.data();
  for (int64_t offset = 0; next != values.data() + values.size(); offset += layout_.width) {
    for (int64_t row = layout_.FirstRowOf(block); row < layout_.EndRowOf(block); ++row) {
      std::memcpy(At(row) + offset, next, layout_.row_bytes());
      next += layout_.row_bytes();
    }
  }
  steps_ = steps;
}

// Without it, a large table's step would be a chain of cache misses.
void TableSlice::Prefetch(absl::Span<const int64_t> rows, size_t current) const {
  constexpr size_t kRowsAhead = 8;
  constexpr int64_t kFloatsInLine = 16;
  constexpr int64_t kMostFloats = 8 * kFloatsInLine;
  if (current + kRowsAhead >= rows.size()) return;
  const float* row = At(rows[current + kRowsAhead]);
  for (int64_t i = 0; i < std::min(layout_.width, kMostFloats); i += kFloatsInLine) {
    __builtin_prefetch(row + i);
  }
}

void TableSlice::Update(uint64_t version, RowSum::OfTable gradient, double lr_factor,
                        double scale) {
  const RowOptimizer optimizer(rule_, lr_factor, scale, ++steps_);
  for (size_t i = 0; i < gradient.ids.size(); ++i) {
    Prefetch(gradient.ids, i);
    const int64_t id = gradient.ids[i];
    float* row = At(id);
    if (held_[layout_.LocalBlock(id)]) set_aside_.try_emplace(id, row, row + stride_);
    optimizer.Update(row, &gradient.values[i * layout_.width], layout_.width);
  }
  if (changes_) changes_->Note(version, std::move(gradient.ids));
}

std::string TableSlice::Weights(absl::Span<const int64_t> rows) const {
  std::string values;
  values.reserve(rows.size() * layout_.row_bytes());
  for (size_t i = 0; i < rows.size(); ++i) {
    Prefetch(rows, i);
    values.append(reinterpret_cast<const char*>(At(rows[i])), layout_.row_bytes());
  }
  return values;
}

std::vector<int64_t> TableSlice::Changed(uint64_t since, int64_t first, int64_t most) const {
  if (auto known = changes_ ? changes_->ChangedAfter(since) : std::nullopt) {
    const auto begin = std::ranges::lower_bound(*known, first);
    return {begin, begin + std::min(most, known->end() - begin)};
  }
  std::vector<int64_t> rows;
  for (int64_t block = layout_.placement.NextOn(shard_, layout_.BlockOf(first));
       block < layout_.end_block(); block = layout_.placement.NextOn(shard_, block + 1)) {
    for (int64_t row = std::max(first, layout_.FirstRowOf(block)); row < layout_.EndRowOf(block);
         ++row) {
      if (std::ssize(rows) == most) return rows;
      rows.push_back(row);
    }
  }
  return rows;
}

void TableSlice::Hold(bool held) {
  held_.assign(held_.size(), held);
  held_steps_ = steps_;
  set_aside_ = {};
}

std::optional<v1::ChunkState> TableSlice::ReadHeld(int64_t block) {
  const int64_t first = layout_.FirstRowOf(block);
  if (!held_[layout_.LocalBlock(first)]) return std::nullopt;
  held_[layout_.LocalBlock(first)] = false;
  const int64_t rows = layout_.EndRowOf(block) - first;
  v1::ChunkState state;
  state.add_steps(held_steps_);
  std::string& values = *state.mutable_values();
  values.resize(arrays_ * rows * layout_.row_bytes());
  for (int64_t i = 0; i < rows; ++i) {
    const auto copy = set_aside_.extract(first + i);
    const float* row = copy ? copy.mapped().data() : At(first + i);
    for (int64_t array = 0; array < arrays_; ++array) {
      std::memcpy(&values[(array * rows + i) * layout_.row_bytes()], row + array * layout_.width,
                  layout_.row_bytes());
    }
  }
  return state;
}

}  // namespace gradsum
