#pragma once

#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace gradsum {

// Lets only a few large fetches use a shard's link at a time. If all ran at once, all workers would
// finish late, and then compute and push together. With turns, the first workers push while the
// last still fetch. Thread-safe.
class FetchTurns {
 public:
  // A turn lasts as long as this object.
  class Turn {
   public:
    // A worker's link is filled by all shards, so as many turns as shards keep every link busy.
    Turn(FetchTurns& turns, int shards) : turns_(turns) {
      const auto is_free = [&]() ABSL_SHARED_LOCKS_REQUIRED(turns.mutex_) {
        return turns.taken_ < shards;
      };
      turns.mutex_.LockWhenWithTimeout(absl::Condition(&is_free), kPatience);
      ++turns.taken_;
      turns.mutex_.Unlock();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      absl::MutexLock lock(&turns_.mutex_);
      --turns_.taken_;
    }

   private:
    FetchTurns& turns_;
  };

 private:
  // The wait for a turn is bounded, because the workers that hold the turns may be frozen.
  static constexpr absl::Duration kPatience = absl::Milliseconds(250);

  absl::Mutex mutex_;
  int taken_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradsum
