#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "common/base/bytes.h"
#include "common/codec/format.h"
#include "common/layout/layout.h"
#include "common/step/timeline.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/shard.pb.h"
#include "server/shard/backlog.h"

namespace gradsum {

class PastVersions;
class ShardStore;
class TableStore;

// One slice of the parameters, in two versions: the current one, and the one that the newest
// attempt is making. Pushes drive it, with no word of a commit from the coordinator:
//
//   a push for a newer attempt, based on the current version   drops the attempt under way
//   a push for a newer attempt, based on the attempt under way makes that one current
//   a push for an older or dropped attempt, or a repeated one  is ignored
//
// Chunks may come in any order. Each is updated on the thread that brings its last share. Its
// rows of all tables count as one more chunk. In async mode a push waits in the backlog, and all of
// this happens when the coordinator says Apply. Thread-safe.
class Shard {
 public:
  // Gets Summed, Updated and failures, on the thread that caused them.
  using Reporter = std::function<void(const v1::ServeRequest&)>;

  // `device` holds the tensors, and is named as in LibTorch: "cpu" or "cuda:0".
  static absl::StatusOr<std::shared_ptr<Shard>> Create(const v1::ShardSetup& setup,
                                                       const std::string& device,
                                                       Reporter reporter);
  ~Shard();

  const Layout& layout() const { return layout_; }
  int index() const { return index_; }
  uint64_t incarnation() const { return incarnation_; }
  Format wire() const { return wire_; }
  bool Owns(int64_t chunk) const;
  // How many threads are worth giving to one worker's pushes, where no network holds them up.
  int threads() const { return threads_; }

  // The size of the values that go with `header`.
  absl::StatusOr<size_t> PushedBytes(const v1::PushHeader& header) const;

  // An error means a malformed push, which has changed nothing. With `sums_in_order` it blocks
  // until the lower ranks have pushed this chunk, or the attempt is dropped.
  absl::Status Push(const v1::PushHeader& header, Bytes values);

  // An error means a malformed request. In shard_rows.cc.
  absl::StatusOr<v1::ServeRowsResponse> ServeRows(v1::ServeRowsRequest request);

  // Takes a chunk or block of a checkpoint, as an upload with the optimizer's state.
  absl::Status Restore(uint64_t attempt, int64_t chunk, const v1::ChunkState& state);

  // Releases whatever waits on this attempt or an earlier one that is incomplete.
  void Drop(uint64_t attempt);

  // With clipping: scales the summed gradient and updates every chunk.
  void Clip(const v1::Clip& clip);

  // In shard_async.cc.
  void Apply(const v1::Apply& order);
  void Keep(const v1::Keep& keep);

  // Waits for a chunk of `version`. Returns nothing if the version is gone, the shard is closed, or
  // `cancelled`, which is asked now and then, says so. The bytes are overwritten only once that
  // version can no longer be the base of a step.
  std::optional<Bytes> AwaitChunk(uint64_t version, int64_t chunk, v1::PullRequest::Form form,
                                  absl::FunctionRef<bool()> cancelled);

  // Whether AwaitChunk would return at once.
  bool IsDecided(uint64_t version, int64_t chunk);

  absl::Status Copy(Bytes weights, MutableBytes destination, bool on_host) const;

  // Keeps a committed version, or for 0 none, until each chunk of it has been read. A chunk that is
  // about to be overwritten first is copied aside, so training doesn't wait for the reader.
  absl::Status Hold(uint64_t version);
  absl::StatusOr<v1::ChunkState> ReadHeld(uint64_t version, int64_t chunk);

  // The reporter is not called once this has returned, though a late push may still finish.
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
    // The version that is held, or 0, and where: in a slot, or copied aside.
    uint64_t held ABSL_GUARDED_BY(mutex) = 0;
    int held_slot ABSL_GUARDED_BY(mutex) = 0;
    std::optional<v1::ChunkState> set_aside ABSL_GUARDED_BY(mutex);
  };

  Shard(const v1::ShardSetup& setup, Layout layout, int threads, Reporter reporter);

  absl::Status CheckHeader(const v1::PushHeader& header) const;
  absl::Status PushRows(v1::RowPush push);
  absl::Status Defer(uint64_t attempt, absl::FunctionRef<Backlog::Norm()> add);
  // The attempt that a push belongs to, or nothing if it is to be ignored.
  absl::StatusOr<std::optional<Attempt>> Admit(const v1::PushHeader& header, size_t place);
  absl::Status Begin(const v1::PushHeader& header) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddShare(const Attempt& attempt, const v1::PushHeader& header, Bytes values);
  void Update(const Attempt& attempt, int64_t chunk, ChunkSum& sum, Bytes gradient)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(sum.mutex);
  bool Decided(uint64_t version, int64_t place) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  std::optional<int> SlotOf(uint64_t version, int64_t place) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void NoteSummed(const Attempt& attempt);
  void NoteWritten(const Attempt& attempt, int64_t chunk);
  void NoteUpdated(const Attempt& attempt, size_t place);
  double SquaredNorm() const;
  void ReportSummed(uint64_t attempt, double squared_norm);
  void Report(v1::ServeRequest report);
  void ReportIfError(const absl::Status& status);

  const Layout layout_;
  const int index_;
  const Format wire_;
  const int threads_;
  const bool clips_;
  const bool sums_in_order_;
  const uint64_t incarnation_;
  const std::string lane_ = "shard";
  const std::string rows_lane_ = "rows";
  Timeline timeline_;
  std::unique_ptr<ShardStore> store_;
  // Null if it has no rows.
  std::unique_ptr<TableStore> tables_;
  // Both null outside async mode.
  std::unique_ptr<Backlog> backlog_;
  std::unique_ptr<PastVersions> past_versions_;
  // By place in this shard, as is `made_by_`. A chunk's lock is taken before `mutex_`.
  std::vector<ChunkSum> sums_;
  // The chunks', and one more for any rows.
  const size_t places_;

  // No attempt up to this one will get another push. Set under `mutex_`.
  std::atomic<uint64_t> dropped_ = 0;

  absl::Mutex reporter_mutex_;
  // Null once it is closed.
  Reporter reporter_ ABSL_GUARDED_BY(reporter_mutex_);

  absl::Mutex mutex_;
  uint64_t current_ ABSL_GUARDED_BY(mutex_) = 0;
  Attempt attempt_ ABSL_GUARDED_BY(mutex_);
  // For each share in turn, which places it has pushed.
  std::vector<bool> pushed_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint64_t> made_by_ ABSL_GUARDED_BY(mutex_);
  size_t summed_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t updated_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradsum
