#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "server/shard/table_slice.h"

namespace gradsum {

// A shard's slices of all tables. They have one version, since a second would double their memory.
// So an attempt's gradient is only staged, and is applied when anything first names its version as
// committed. Dropping an attempt just forgets that gradient. Thread-safe.
class TableStore {
 public:
  // `layout` must outlive it. Throws if memory is short.
  TableStore(const v1::ShardSetup& setup, const Layout& layout);

  absl::Status Check(const v1::RowGradients& gradients) const;

  absl::Status Upload(const v1::RowUpload& upload);
  // Returns true with the attempt's last block.
  absl::StatusOr<bool> Restore(uint64_t attempt, int64_t block, const v1::ChunkState& state);

  // Takes each share's checked gradients once. With the last, stages their sum and returns true.
  bool AddShare(const v1::PushHeader& header, v1::RowGradients gradients);
  void Stage(const v1::PushHeader& header, RowSum sum);
  // Both are of the staged gradient.
  void Scale(uint64_t attempt, double scale);
  double SquaredNorm();

  absl::StatusOr<v1::ServeRowsResponse> Fetch(const v1::RowFetch& fetch);
  absl::StatusOr<v1::ServeRowsResponse> Changes(const v1::RowChanges& changes);

  // As in Shard.
  absl::Status Hold(uint64_t version);
  absl::StatusOr<v1::ChunkState> ReadHeld(uint64_t version, int64_t block);

 private:
  struct Staged {
    uint64_t attempt = 0;
    RowSum sum;
    double lr_factor = 0;
    double scale = 1;
  };

  absl::Status Check(const v1::Rows& rows) const;
  absl::StatusOr<TableSlice*> SliceWith(int64_t block);
  // Fails if the slices are then still older than `version`.
  absl::Status Commit(uint64_t version) ABSL_LOCKS_EXCLUDED(mutex_);

  const Layout& layout_;
  const int shard_;
  const v1::Optimizer optimizer_;

  // Guards what the slices hold, too.
  absl::Mutex mutex_;
  std::deque<TableSlice> slices_;
  uint64_t version_ ABSL_GUARDED_BY(mutex_) = 0;
  Staged staged_ ABSL_GUARDED_BY(mutex_);
  uint64_t held_ ABSL_GUARDED_BY(mutex_) = 0;

  // The newest attempt, and what has come of it so far.
  uint64_t attempt_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<v1::RowGradients> shares_ ABSL_GUARDED_BY(mutex_);
  int shares_awaited_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<int64_t> restored_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsum
