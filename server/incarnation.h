#pragma once

#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "common/base/pipe.h"
#include "common/wire/shard_link.h"
#include "common/wire/state_link.h"
#include "server/coordinator_host.h"
#include "server/run_folder.h"
#include "server/server_options.h"
#include "server/shard_member.h"

namespace gradsum {

// A coordinator and the server's own shard, from their start or a checkpoint until the job ends or
// a shard is lost. Moves the weights between the shards and the run folder.
class Incarnation {
 public:
  // `folder` must outlive it.
  Incarnation(ServerOptions options, RunFolder& folder, std::shared_ptr<TraceFile> trace,
              std::optional<StoredCheckpoint> resume);
  ~Incarnation();

  // Does the coordinator's chores until it ends.
  Parting Run();

  CoordinatorHost& host() { return host_; }
  // Null until it is set up.
  std::shared_ptr<Shard> shard() { return shard_.shard(); }

 private:
  absl::Status Restore(const RestoreShards& chore);
  absl::Status Write(const WriteCheckpoint& chore);
  absl::Status Finish(const Chore& chore);
  absl::Status Save(const Chore& chore);
  absl::Status Pull(const SaveModel& chore, const Layout& layout, ChunkSink& sink);
  absl::Status FetchTables(const SaveModel& chore, const Layout& layout, ChunkSink& sink);
  // One for each shard, and none for the server's own.
  std::vector<std::optional<StateLink>> LinksTo(const v1::WorkerSetup& setup) const;

  const ServerOptions options_;
  RunFolder& folder_;
  const std::optional<StoredCheckpoint> resume_;
  CoordinatorHost host_;
  ShardMember shard_;
  PipeEnd<v1::ServeRequest, v1::ServeResponse> to_shard_;
  std::jthread shard_thread_;
  std::jthread serving_thread_;
};

}  // namespace gradsum
