#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/bytes.h"
#include "common/layout/layout.h"
#include "gradsum/v1/coordinator.pb.h"
#include "server/shard/chunk_store.h"

namespace gradsum {

class DenseWeights;

// Holds the chunks' weights and optimizer state, and updates each as soon as its sum is whole.
class DenseStore final : public ChunkStore {
 public:
  DenseStore(const v1::ShardSetup& setup, const Layout& layout, VersionLedger& ledger,
             Observer& observer);
  ~DenseStore() override;

  // Updates a chunk with a gradient that is whole, in fp32.
  void Apply(const ShardAttempt& attempt, size_t index, Bytes gradient, const std::string& used);

  Bytes Pulled(int slot, size_t index, v1::PullRequest::Form form) const override;
  double SquaredNorm() override;
  void Update(const ShardAttempt& attempt, double scale) override;
  absl::Status Restore(const v1::PushHeader& upload, int64_t part,
                       const v1::ChunkState& state) override;
  absl::Status Hold(uint64_t version) override;
  absl::StatusOr<v1::ChunkState> ReadHeld(uint64_t version, int64_t part) override;

 private:
  // Guarded by the chunk's mutex: the version that is held, or 0, and whether it is still in its
  // slot or has been copied aside.
  struct Held {
    uint64_t version = 0;
    int slot = 0;
    std::optional<v1::ChunkState> set_aside;
  };

  void Sum(const ShardAttempt& attempt, size_t index, const Fragments& values) override;
  // Needs the chunk's lock.
  void Step(const ShardAttempt& attempt, size_t index, Bytes gradient);

  const Placement placement_;
  // False if a single share in shared memory can serve as the sum where it lies.
  const bool always_copies_;
  const std::unique_ptr<DenseWeights> weights_;
  std::vector<Held> held_;
};

}  // namespace gradsum
