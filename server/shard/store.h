#pragma once

#include <cstdint>

#include <absl/status/statusor.h>

#include "gradsum/v1/shard.pb.h"
#include "server/shard/version_ledger.h"

namespace gradsum {

// Holds one kind of a shard's parameters, with their gradient and optimizer state. How a gradient
// gets in is up to each kind. Thread-safe. Methods throw as LibTorch does.
class Store {
 public:
  // Hears how far an attempt has got, on the thread that got it there.
  class Observer {
   public:
    // One more piece has the gradients of all shares. Returns true if it is to be updated at once.
    virtual bool OnSummed(const ShardAttempt& attempt) = 0;
    virtual void OnUpdated(const ShardAttempt& attempt, size_t piece) = 0;

   protected:
    ~Observer() = default;
  };

  virtual ~Store() = default;

  // Of the gradient that was summed last.
  virtual double SquaredNorm() = 0;
  // Scales the attempt's summed gradient, and updates every piece with it.
  virtual void Update(const ShardAttempt& attempt, double scale) = 0;

  // Takes a chunk or block of a checkpoint, as part of the version that `upload` makes.
  virtual absl::Status Restore(const v1::PushHeader& upload, int64_t part,
                               const v1::ChunkState& state) = 0;
  // Keeps a committed version, or for 0 none, until each part of it has been read. What is about to
  // be overwritten first is copied aside, so training doesn't wait for the reader.
  virtual absl::Status Hold(uint64_t version) = 0;
  virtual absl::StatusOr<v1::ChunkState> ReadHeld(uint64_t version, int64_t part) = 0;
};

}  // namespace gradsum
