#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "server/shard/store.h"
#include "server/shard/table_slice.h"

namespace gradsum {

// A shard's slices of all tables. They have one version, since a second would double their memory.
// So an attempt's gradient is only staged, and is applied when anything first names its version as
// committed. Dropping an attempt just forgets that gradient. Thread-safe.
class RowStore final : public Store {
 public:
  // The references must outlive it. In the ledger, its piece follows the shard's chunks.
  RowStore(const v1::ShardSetup& setup, const Layout& layout, VersionLedger& ledger,
           Observer& observer);

  absl::Status Check(const v1::RowGradients& gradients) const;
  absl::Status Upload(const v1::RowUpload& upload);
  // Takes a share's checked gradients. With the last share's, it stages their sum.
  absl::Status Push(const v1::PushHeader& header, v1::RowGradients gradients);
  void Stage(const ShardAttempt& attempt, RowSum sum);

  absl::StatusOr<v1::ServeRowsResponse> Fetch(const v1::RowFetch& fetch);
  absl::StatusOr<v1::ServeRowsResponse> Changes(const v1::RowChanges& changes);

  double SquaredNorm() override;
  void Update(const ShardAttempt& attempt, double scale) override;
  absl::Status Restore(const v1::PushHeader& upload, int64_t part,
                       const v1::ChunkState& state) override;
  absl::Status Hold(uint64_t version) override;
  absl::StatusOr<v1::ChunkState> ReadHeld(uint64_t version, int64_t part) override;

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
  VersionLedger& ledger_;
  Observer& observer_;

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
