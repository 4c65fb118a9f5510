#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "common/codec/format.h"
#include "common/protocol/timeline.h"
#include "server/shard/backlog.h"
#include "server/shard/chunk_store.h"
#include "server/shard/exchanges.h"
#include "server/shard/past_versions.h"

namespace gradsum {

class RowStore;

// Serves pushes and pulls for one slice of the parameters. Push shows a step from top to bottom.
// No call waits for another member. An error from a call means a malformed request, which has
// changed nothing; the shard's own failures go to the reporter. Thread-safe.
class Shard final : private Store::Observer {
 public:
  // Gets what the shard has to tell the coordinator, on the thread that caused it.
  using Reporter = std::function<void(const v1::ServeRequest&)>;
  // Gets nothing if the version is gone. It must not call the shard. The bytes are overwritten only
  // once their version can no longer be the base of a step.
  using OnChunk = std::function<void(std::optional<Bytes>)>;

  static absl::StatusOr<std::shared_ptr<Shard>> Create(const v1::ShardSetup& setup,
                                                       Reporter reporter);
  ~Shard();

  const Layout& layout() const { return layout_; }
  int index() const { return setup_.index(); }
  uint64_t incarnation() const { return setup_.incarnation(); }
  Format wire() const;
  // How many threads are worth giving to one worker's pushes, where no network holds them up.
  int threads() const { return threads_; }

  // The size of the values that go with `header`.
  absl::StatusOr<size_t> PushedBytes(const v1::PushHeader& header) const;
  // Keeps `owner` for as long as it needs the values, which may be past the call's end.
  absl::Status Push(const v1::PushHeader& header, Fragments values,
                    std::shared_ptr<const void> owner);
  // Calls back once the shard's chunk of that index exists in `version`, or never will.
  void Pull(uint64_t version, int64_t index, v1::PullRequest::Form form, OnChunk on_chunk);
  absl::StatusOr<v1::ServeRowsResponse> ServeRows(v1::ServeRowsRequest request);
  Exchanges& exchanges() { return exchanges_; }

  // Takes a Clip, Apply, Keep, Drop or Hold from the coordinator.
  void Obey(const v1::ServeResponse& order);

  // As in Store.
  absl::Status Restore(uint64_t attempt, int64_t part, const v1::ChunkState& state);
  absl::StatusOr<v1::ChunkState> ReadHeld(uint64_t version, int64_t part);

  // The reporter is not called once this has returned, though a late push may still finish.
  void Close();

 private:
  Shard(const v1::ShardSetup& setup, Layout layout, Reporter reporter);

  // Null if the part is another shard's.
  Store* StoreOf(int64_t part) const;
  absl::Status Defer(uint64_t attempt, const Backlog::Norm& norm);
  void Apply(const v1::Apply& order);
  bool OnSummed(const ShardAttempt& attempt) override;
  void OnUpdated(const ShardAttempt& attempt, size_t piece) override;
  void Report(v1::ServeRequest report);
  // Returns what `body` does. If it throws, the shard has failed, and reports that instead.
  absl::Status Guarded(absl::FunctionRef<absl::Status()> body);

  const v1::ShardSetup setup_;
  const Layout layout_;
  const int threads_;
  Timeline timeline_;
  VersionLedger ledger_;
  const std::unique_ptr<ChunkStore> chunks_;
  // Null if the shard has no rows.
  std::unique_ptr<RowStore> rows_;
  std::vector<Store*> stores_ = {chunks_.get()};
  Exchanges exchanges_;
  // Used only if attempts are deferred.
  Backlog backlog_;
  PastVersions past_versions_;

  absl::Mutex reporter_mutex_;
  // Null once the shard is closed.
  Reporter reporter_ ABSL_GUARDED_BY(reporter_mutex_);
};

}  // namespace gradsum
