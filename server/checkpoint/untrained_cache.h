#pragma once

#include <utility>

#include <absl/status/statusor.h>

#include "common/protocol/snapshot.h"
#include "server/checkpoint/frozen_file.h"

namespace gradsum {

// The untrained tensors of the latest snapshot, so that the next snapshot can leave out those that
// haven't changed. One thread at a time.
class UntrainedCache {
 public:
  explicit UntrainedCache(UntrainedBytes stored = {}) : tensors_(std::move(stored)) {}

  // Checks the snapshot's header and reads up to its first parameter. Gives all untrained tensors.
  // An unchanged tensor keeps its string, which is how FrozenFile recognizes it. kDataLoss if the
  // header doesn't fit the schema, or leaves out a tensor that isn't here. A failure changes
  // nothing in the cache.
  absl::StatusOr<UntrainedBytes> Read(const v1::Schema& schema, SnapshotSource& snapshot);

 private:
  UntrainedBytes tensors_;
};

}  // namespace gradsum
