#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "common/base/bytes.h"
#include "gradsum/v1/coordinator.pb.h"

namespace gradsum {

// Where attempts are deferred: the weights of each version that a worker may be pulling, which the
// shard's two slots would overwrite too soon. Memory is used again but never freed, as a frame on
// its way to a dropped attempt may still refer to it. Thread-safe.
class PastVersions {
 public:
  explicit PastVersions(size_t chunks) : chunks_(chunks) {}

  // A chunk has the same size in every version.
  void Store(uint64_t version, size_t place, Bytes weights) {
    absl::MutexLock lock(&mutex_);
    auto copy = std::ranges::find(copies_, version, &Copy::version);
    if (copy == copies_.end()) copy = std::ranges::find(copies_, 0, &Copy::version);
    if (copy == copies_.end()) copy = copies_.emplace(copy, Copy{.chunks = Chunks(chunks_)});
    copy->version = version;
    copy->chunks[place].assign(weights.begin(), weights.end());
  }

  // Only for a version that is whole.
  std::optional<Bytes> Find(uint64_t version, size_t place) {
    absl::MutexLock lock(&mutex_);
    const auto copy = std::ranges::find(copies_, version, &Copy::version);
    if (version == 0 || copy == copies_.end()) return std::nullopt;
    return copy->chunks[place];
  }

  void Keep(const v1::Keep& keep) {
    absl::MutexLock lock(&mutex_);
    for (Copy& copy : copies_) {
      if (std::ranges::count(keep.versions(), copy.version) == 0) copy.version = 0;
    }
  }

 private:
  using Chunks = std::vector<std::vector<std::byte>>;
  struct Copy {
    uint64_t version = 0;
    Chunks chunks;
  };

  const size_t chunks_;
  absl::Mutex mutex_;
  std::deque<Copy> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsum
