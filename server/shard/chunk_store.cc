#include "server/shard/chunk_store.h"

#include <utility>

#include "common/base/fault_point.h"

namespace gradsum {

void ChunkStore::Add(const ShardAttempt& attempt, size_t index, Share share) {
  FaultPoint("sum");
  Chunk& chunk = chunks_[index];
  // A newer attempt may begin at any moment, but it can't touch this chunk, and so can't be
  // completed and swap the slots, until this lock is free.
  absl::MutexLock lock(&chunk.mutex);
  if (chunk.attempt > attempt.id || ledger_.IsDropped(attempt.id)) return;
  if (std::exchange(chunk.attempt, attempt.id) < attempt.id) {
    chunk.shares = 0;
    chunk.used.assign(share.used.size(), 0);
    chunk.early.clear();
  }
  const auto take = [&](const Share& one) {
    for (size_t i = 0; i < chunk.used.size(); ++i) chunk.used[i] |= one.used[i];
    ++chunk.shares;
    Sum(attempt, index, one.values);
  };
  if (!sums_in_order_) return take(share);
  const int rank = share.rank;
  chunk.early[rank] = std::move(share);
  while (const auto next = chunk.early.extract(chunk.shares)) take(next.mapped());
}

void ChunkStore::ReleaseDropped() {
  if (!sums_in_order_) return;
  for (Chunk& chunk : chunks_) {
    absl::MutexLock lock(&chunk.mutex);
    if (ledger_.IsDropped(chunk.attempt)) chunk.early.clear();
  }
}

}  // namespace gradsum
