#include "server/shard/row_store.h"

#include <algorithm>
#include <new>
#include <utility>

#include "common/base/status.h"
#include "common/config/optimizer_state.h"
#include "common/protocol/limits.h"
#include "common/tensor/guard.h"

namespace gradsum {
namespace {

// A whole table reaches a new worker in pages of this size.
constexpr int64_t kPageBytes = 16 << 20;

}  // namespace

RowStore::RowStore(const v1::ShardSetup& setup, const Layout& layout, VersionLedger& ledger,
                   Observer& observer)
    : layout_(layout),
      shard_(setup.index()),
      optimizer_(setup.optimizer()),
      ledger_(ledger),
      observer_(observer) {
  for (int i = 0; i < std::ssize(layout.tables()); ++i) {
    const TableLayout& table = layout.tables()[i];
    try {
      slices_.emplace_back(setup, optimizer_, i, table);
    } catch (const std::bad_alloc&) {
      const v1::Table& spec = setup.partition().schema().tables(i);
      const int64_t bytes = table.BlocksOn(shard_) * table.block_rows * table.row_bytes() *
                            (1 + std::ssize(StateNames(optimizer_, spec)));
      ThrowIfError(absl::ResourceExhaustedError(absl::StrCat(
          "it has no room for its ", bytes >> 20, " MiB of the table \"", spec.tensor().names(0),
          "\" and its optimizer state; run more shards, on more hosts")));
    }
  }
}

absl::Status RowStore::Check(const v1::Rows& rows) const {
  if (rows.table() < 0 || rows.table() >= std::ssize(slices_) ||
      rows.ids_size() * layout_.tables()[rows.table()].row_bytes() > kMaxRowBytes ||
      !std::ranges::all_of(rows.ids(),
                           [&](int64_t id) { return slices_[rows.table()].Owns(id); })) {
    return absl::OutOfRangeError("a request names too many rows, or some that this shard lacks");
  }
  return absl::OkStatus();
}

absl::Status RowStore::Check(const v1::RowGradients& gradients) const {
  for (const v1::Rows& rows : gradients.tables()) {
    GRADSUM_RETURN_IF_ERROR(Check(rows));
    if (slices_[rows.table()].frozen() ||
        std::ssize(rows.values()) != rows.ids_size() * layout_.tables()[rows.table()].row_bytes()) {
      return absl::OutOfRangeError("a push doesn't fit its table");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TableSlice*> RowStore::SliceWith(int64_t block) {
  if (block < layout_.chunks() || block >= layout_.parts() ||
      layout_.placement().ShardOf(block) != shard_) {
    return absl::OutOfRangeError("a request names another shard's block");
  }
  return &slices_[layout_.TableOf(block)];
}

absl::Status RowStore::Upload(const v1::RowUpload& upload) {
  const v1::RowBlock& block = upload.block();
  GRADSUM_ASSIGN_OR_RETURN(TableSlice* const slice, SliceWith(block.number()));
  if (block.values().size() != layout_.SizeOf(block.number()) * sizeof(float)) {
    return absl::OutOfRangeError("an upload doesn't have the size of its block");
  }
  absl::MutexLock lock(&mutex_);
  if (version_ != 0 || upload.attempt() < attempt_) return absl::OkStatus();
  attempt_ = upload.attempt();
  slice->SetBlock(block.number(), block.values(), /*steps=*/0);
  return absl::OkStatus();
}

absl::Status RowStore::Restore(const v1::PushHeader& upload, int64_t part,
                               const v1::ChunkState& state) {
  GRADSUM_ASSIGN_OR_RETURN(TableSlice* const slice, SliceWith(part));
  if (state.values().size() != slice->arrays() * layout_.SizeOf(part) * sizeof(float) ||
      state.steps_size() != 1 || state.steps(0) < 0 || state.steps(0) >> 62 != 0) {
    return absl::OutOfRangeError("a checkpoint's block doesn't fit this shard");
  }
  {
    absl::MutexLock lock(&mutex_);
    if (version_ != 0 || upload.attempt() < attempt_) return absl::OkStatus();
    if (std::exchange(attempt_, upload.attempt()) < upload.attempt()) restored_.clear();
    slice->SetBlock(part, state.values(), state.steps(0));
    restored_.insert(part);
    int64_t blocks = 0;
    for (const TableLayout& table : layout_.tables()) blocks += table.BlocksOn(shard_);
    if (std::ssize(restored_) < blocks) return absl::OkStatus();
  }
  return Push(upload, {});
}

absl::Status RowStore::Push(const v1::PushHeader& header, v1::RowGradients gradients) {
  GRADSUM_ASSIGN_OR_RETURN(const std::optional<ShardAttempt> attempt,
                           ledger_.Admit(header, layout_.ChunksOn(shard_)));
  if (!attempt) return absl::OkStatus();
  std::vector<v1::RowGradients> shares;
  {
    absl::MutexLock lock(&mutex_);
    if (attempt->id < attempt_) return absl::OkStatus();
    if (std::exchange(attempt_, attempt->id) < attempt->id || shares_.empty()) {
      shares_.assign(attempt->shares, {});
      shares_awaited_ = attempt->shares;
    }
    shares_[header.rank()] = std::move(gradients);
    if (--shares_awaited_ > 0) return absl::OkStatus();
    shares.swap(shares_);
  }
  Stage(*attempt, SumRows(layout_, shares));
  if (attempt->base == 0 || observer_.OnSummed(*attempt)) Update(*attempt, 1);
  return absl::OkStatus();
}

void RowStore::Stage(const ShardAttempt& attempt, RowSum sum) {
  // Only an upload has a base that is no version.
  Commit(attempt.base).IgnoreError();
  absl::MutexLock lock(&mutex_);
  if (attempt.id > staged_.attempt) staged_ = {attempt.id, std::move(sum), attempt.lr_factor};
}

void RowStore::Update(const ShardAttempt& attempt, double scale) {
  {
    absl::MutexLock lock(&mutex_);
    if (staged_.attempt == attempt.id) staged_.scale = scale;
  }
  observer_.OnUpdated(attempt, layout_.ChunksOn(shard_));
}

double RowStore::SquaredNorm() {
  absl::MutexLock lock(&mutex_);
  return staged_.sum.squared_norm;
}

absl::Status RowStore::Commit(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  if (version == staged_.attempt && version > version_) {
    for (auto& [table, gradient] : std::exchange(staged_.sum.tables, {})) {
      slices_[table].Update(version, std::move(gradient), staged_.lr_factor, staged_.scale);
    }
    version_ = version;
  }
  if (version != 0 && version <= version_) return absl::OkStatus();
  return absl::FailedPreconditionError("the shard lacks that version of its rows");
}

absl::StatusOr<v1::ServeRowsResponse> RowStore::Fetch(const v1::RowFetch& fetch) {
  GRADSUM_RETURN_IF_ERROR(Check(fetch.rows()));
  GRADSUM_RETURN_IF_ERROR(Commit(fetch.version()));
  v1::ServeRowsResponse response;
  absl::ReaderMutexLock lock(&mutex_);
  response.mutable_rows()->set_values(slices_[fetch.rows().table()].Weights(fetch.rows().ids()));
  return response;
}

absl::StatusOr<v1::ServeRowsResponse> RowStore::Changes(const v1::RowChanges& changes) {
  const int table = changes.table();
  if (table < 0 || table >= std::ssize(slices_) || changes.first_row() < 0 ||
      changes.first_row() > layout_.tables()[table].rows) {
    return absl::OutOfRangeError("a request names rows that this shard lacks");
  }
  GRADSUM_RETURN_IF_ERROR(Commit(changes.version()));
  const int64_t most = std::max<int64_t>(kPageBytes / layout_.tables()[table].row_bytes(), 1);
  absl::ReaderMutexLock lock(&mutex_);
  const std::vector<int64_t> ids =
      slices_[table].Changed(changes.since(), changes.first_row(), most);
  v1::ServeRowsResponse response;
  response.set_version(version_);
  response.set_more(std::ssize(ids) == most);
  response.mutable_rows()->set_table(table);
  response.mutable_rows()->mutable_ids()->Assign(ids.begin(), ids.end());
  response.mutable_rows()->set_values(slices_[table].Weights(ids));
  return response;
}

absl::Status RowStore::Hold(uint64_t version) {
  if (version != 0) GRADSUM_RETURN_IF_ERROR(Commit(version));
  absl::MutexLock lock(&mutex_);
  if (version != 0 && version != version_) {
    return absl::InternalError("its rows are past the version that it was asked to hold");
  }
  held_ = version;
  for (TableSlice& slice : slices_) slice.Hold(version != 0);
  return absl::OkStatus();
}

absl::StatusOr<v1::ChunkState> RowStore::ReadHeld(uint64_t version, int64_t part) {
  GRADSUM_ASSIGN_OR_RETURN(TableSlice* const slice, SliceWith(part));
  absl::MutexLock lock(&mutex_);
  if (auto state = version == held_ ? slice->ReadHeld(part) : std::nullopt) {
    return *std::move(state);
  }
  return absl::FailedPreconditionError("the shard doesn't hold that version");
}

}  // namespace gradsum
