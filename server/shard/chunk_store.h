#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "common/base/fragments.h"
#include "common/layout/layout.h"
#include "gradsum/v1/coordinator.pb.h"
#include "server/shard/store.h"

namespace gradsum {

// A shard's chunks of the flat array. They may come in any order, and each is finished on the
// thread that brings its last share. A chunk's index in the shard is its piece in the ledger.
class ChunkStore : public Store {
 public:
  // One worker's gradient for a chunk. `owner` keeps the values alive.
  struct Share {
    int rank = 0;
    std::string used;
    Fragments values;
    std::shared_ptr<const void> owner;
  };

  // Where sums are taken in order, a share that comes early is kept until its turn.
  void Add(const ShardAttempt& attempt, size_t index, Share share);
  // Lets go of the early shares of dropped attempts.
  void ReleaseDropped();

  // What a pull in this form gets.
  virtual Bytes Pulled(int slot, size_t index, v1::PullRequest::Form form) const = 0;

 protected:
  // Its mutex guards all of it and its tensors, and is taken before the ledger's.
  struct Chunk {
    absl::Mutex mutex;
    uint64_t attempt = 0;
    // How many shares have been summed, and which segments any of them had a gradient for.
    int shares = 0;
    std::string used;
    std::map<int, Share> early;
  };

  // The references must outlive it.
  ChunkStore(const v1::ShardSetup& setup, const Layout& layout, VersionLedger& ledger,
             Observer& observer)
      : sums_in_order_(setup.sums_in_order()),
        ledger_(ledger),
        observer_(observer),
        chunks_(layout.ChunksOn(setup.index())) {}

  // Called under the chunk's lock, which already counts this share.
  virtual void Sum(const ShardAttempt& attempt, size_t index, const Fragments& values) = 0;

  const bool sums_in_order_;
  VersionLedger& ledger_;
  Observer& observer_;
  std::vector<Chunk> chunks_;
};

}  // namespace gradsum
