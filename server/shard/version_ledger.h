#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "gradsum/v1/shard.pb.h"

namespace gradsum {

// An attempt as a shard knows it.
struct ShardAttempt {
  uint64_t id = 0;
  // 0 for an upload or a restore.
  uint64_t base = 0;
  int shares = 0;
  double lr_factor = 0;
  // Which of the shard's two slots its version goes in.
  int slot = 0;
};

// Keeps track of a shard's two versions: the current one, and the one that the newest attempt is
// making. Pushes drive it, with no word of a commit from the coordinator:
//
//   a push for a newer attempt, based on the current version   drops the attempt under way
//   a push for a newer attempt, based on the attempt under way makes that attempt current
//   a push for an older or dropped attempt, or a repeated one  is ignored
//
// Each share pushes each of the shard's pieces once. A piece is a chunk, or all rows. Thread-safe.
class VersionLedger {
 public:
  // Gets the slot that has the piece, or nothing if the version is gone.
  using OnDecided = std::function<void(std::optional<int> slot)>;

  // The first `stateless` pieces keep nothing from step to step, so no upload brings them.
  explicit VersionLedger(size_t pieces, size_t stateless = 0)
      : stateless_(stateless), made_by_(pieces), waiting_(pieces) {}

  // The attempt that a push belongs to, or nothing if the push is to be ignored.
  absl::StatusOr<std::optional<ShardAttempt>> Admit(const v1::PushHeader& header, size_t piece);

  // Each returns true for the attempt's last piece.
  bool NoteSummed(const ShardAttempt& attempt);
  bool NoteUpdated(const ShardAttempt& attempt, size_t piece);
  // The attempt, if all of its pieces are summed. Only the first call gets it.
  std::optional<ShardAttempt> TakeSummed(uint64_t attempt);

  // Calls back, now or on another thread, once the piece has been made or never will be.
  void WhenDecided(uint64_t version, size_t piece, OnDecided callback);
  // Nothing unless the version's first piece is there.
  std::optional<int> SlotOf(uint64_t version);

  // No attempt up to this one will get another push.
  void Drop(uint64_t attempt);
  bool IsDropped(uint64_t attempt) const { return attempt <= dropped_; }
  // Drops every attempt, and makes every version gone.
  void Close();

 private:
  using Answers = std::vector<std::pair<OnDecided, std::optional<int>>>;

  absl::Status Begin(const v1::PushHeader& header) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<int> SlotOf(uint64_t version, size_t piece) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Takes the callbacks that can be answered, of the pieces in [begin, end).
  Answers TakeDecided(size_t begin, size_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t stateless_;
  // Set under `mutex_`.
  std::atomic<uint64_t> dropped_ = 0;

  absl::Mutex mutex_;
  uint64_t current_ ABSL_GUARDED_BY(mutex_) = 0;
  ShardAttempt attempt_ ABSL_GUARDED_BY(mutex_);
  // For each share in turn, which pieces it has pushed.
  std::vector<bool> pushed_ ABSL_GUARDED_BY(mutex_);
  // For each piece: the last attempt that updated it, and the callbacks that wait for a version.
  std::vector<uint64_t> made_by_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::vector<std::pair<uint64_t, OnDecided>>> waiting_ ABSL_GUARDED_BY(mutex_);
  size_t summed_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t updated_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradsum
