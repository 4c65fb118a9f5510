#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/bytes.h"
#include "common/layout/layout.h"
#include "gradsum/v1/coordinator.pb.h"
#include "server/shard/store.h"

namespace gradsum {

class DenseWeights;

// A shard's chunks of the flat array. They may come in any order, and each is updated on the
// thread that brings its last share. A chunk's index in the shard is its piece in the ledger.
class DenseStore final : public Store {
 public:
  // One worker's gradient for a chunk. `owner` keeps the values alive.
  struct Share {
    int rank = 0;
    std::string used;
    Bytes values;
    std::shared_ptr<const void> owner;
  };

  // The references must outlive it.
  DenseStore(const v1::ShardSetup& setup, const Layout& layout, const std::string& device,
             VersionLedger& ledger, Observer& observer);
  ~DenseStore() override;

  // Where sums are taken in order, a share that comes early is kept until its turn.
  void Add(const ShardAttempt& attempt, size_t index, Share share);
  // Lets go of the early shares of dropped attempts.
  void ReleaseDropped();
  // Updates a chunk with a gradient that is whole, in fp32.
  void Apply(const ShardAttempt& attempt, size_t index, Bytes gradient, const std::string& used);

  Bytes Weights(int slot, size_t index, v1::PullRequest::Form form) const;
  void Copy(Bytes weights, MutableBytes destination, bool on_host) const;

  double SquaredNorm() override;
  void Update(const ShardAttempt& attempt, double scale) override;
  absl::Status Restore(const v1::PushHeader& upload, int64_t part,
                       const v1::ChunkState& state) override;
  absl::Status Hold(uint64_t version) override;
  absl::StatusOr<v1::ChunkState> ReadHeld(uint64_t version, int64_t part) override;

 private:
  // Its mutex guards all of it and its tensors, and is taken before the ledger's.
  struct Chunk {
    absl::Mutex mutex;
    uint64_t attempt = 0;
    int shares = 0;
    std::string used;
    std::map<int, Share> early;
    // The version that is held, or 0, and where it is: in a slot, or copied aside.
    uint64_t held = 0;
    int held_slot = 0;
    std::optional<v1::ChunkState> set_aside;
  };

  // Both need the chunk's lock.
  void Sum(const ShardAttempt& attempt, size_t index, const Share& share);
  void Step(const ShardAttempt& attempt, size_t index, Bytes gradient);

  const Placement placement_;
  const bool sums_in_order_;
  // False if a single share's values can serve as the sum where they lie.
  const bool always_copies_;
  VersionLedger& ledger_;
  Observer& observer_;
  const std::unique_ptr<DenseWeights> weights_;
  std::vector<Chunk> chunks_;
};

}  // namespace gradsum
