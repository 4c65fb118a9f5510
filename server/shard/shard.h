#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/types/span.h>

#include "common/layout/layout.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/shard.pb.h"

namespace gradsum {

class ShardStore;

// One slice of the parameters, in two versions: the current one, and the one that the newest
// attempt is making. Pushes drive it, with no word from the coordinator:
//
//   a push for a newer attempt, based on the current version   drops the attempt under way
//   a push for a newer attempt, based on the attempt under way makes that one current
//   a push for an older attempt, or one that was seen before   is ignored
//
// A chunk is summed and updated on the thread that brings its last share. Thread-safe.
class Shard {
 public:
  // Gets Summed, Updated and failures, on the thread that caused them.
  using Reporter = std::function<void(const v1::ServeRequest&)>;

  // `gpu` is the CUDA device that holds the tensors, or -1 for the CPU.
  static absl::StatusOr<std::shared_ptr<Shard>> Create(const v1::ShardSetup& setup, int gpu,
                                                       Reporter reporter);
  ~Shard();

  const Layout& layout() const { return layout_; }
  int index() const { return index_; }
  bool Owns(int64_t chunk) const;

  // An error means a malformed push, which has changed nothing.
  absl::Status Push(const v1::PushHeader& header, absl::Span<const float> values);

  // With clipping: scales the summed gradient and updates every chunk.
  void Clip(const v1::Clip& clip);

  // Waits for a chunk of `version`, and returns the slot that holds it. Returns nothing if the
  // version is gone, the shard is closed, or `cancelled` was set before a call of Wake.
  std::optional<int> AwaitChunk(uint64_t version, int64_t chunk,
                                const std::atomic<bool>& cancelled);

  // A slot is overwritten only once the version in it can no longer be the base of a step.
  absl::Span<const float> Weights(int slot, int64_t chunk) const;
  absl::Status CopyWeights(int slot, int64_t chunk, float* destination, bool on_host) const;

  void Wake();
  void Close();

 private:
  struct Attempt {
    uint64_t id = 0;
    uint64_t base = 0;
    int shares = 0;
    double lr_factor = 0;
    // Where its version goes.
    int slot = 0;
  };
  struct ChunkSum {
    absl::Mutex mutex;
    uint64_t attempt ABSL_GUARDED_BY(mutex) = 0;
    int shares ABSL_GUARDED_BY(mutex) = 0;
    std::string used ABSL_GUARDED_BY(mutex);
  };

  Shard(const v1::ShardSetup& setup, Layout layout, Reporter reporter);

  // The attempt that a push belongs to, or nothing if it is to be ignored.
  absl::StatusOr<std::optional<Attempt>> Admit(const v1::PushHeader& header);
  absl::Status Begin(const v1::PushHeader& header) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddShare(const Attempt& attempt, const v1::PushHeader& header,
                absl::Span<const float> values);
  void NoteSummed(const Attempt& attempt);
  void NoteUpdated(const Attempt& attempt, int64_t chunk);
  void ReportIfError(const absl::Status& status);

  const Layout layout_;
  const int index_;
  const bool clips_;
  const Reporter reporter_;
  std::unique_ptr<ShardStore> store_;
  // By place in this shard, as is `made_by_`. A chunk's lock is taken before `mutex_`.
  std::vector<ChunkSum> sums_;

  absl::Mutex mutex_;
  uint64_t current_ ABSL_GUARDED_BY(mutex_) = 0;
  Attempt attempt_ ABSL_GUARDED_BY(mutex_);
  // How many chunks each share has pushed.
  std::vector<int64_t> pushed_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint64_t> made_by_ ABSL_GUARDED_BY(mutex_);
  size_t summed_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t updated_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradsum
