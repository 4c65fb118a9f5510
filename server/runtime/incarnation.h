#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/base/pipe.h"
#include "common/rpc/shard_link.h"
#include "common/rpc/state_link.h"
#include "server/checkpoint/untrained_cache.h"
#include "server/run_folder/run_folder.h"
#include "server/runtime/coordinator_host.h"
#include "server/runtime/shard_member.h"

namespace gradsum {

// What a job's coordinator and first shard are started with.
struct ServerOptions {
  v1::Job job;
  std::filesystem::path out;
  bool locks_out = true;
  std::optional<std::filesystem::path> trace;
  Address listen;
  std::optional<Address> metrics_listen;
  // How long to go on answering once the job has finished.
  absl::Duration linger;
  Network network;
  CoordinatorOptions coordinator;

  // How this process reaches a shard that has joined.
  ShardContact ContactFor(const v1::Endpoint& shard, uint64_t incarnation) const {
    return {Resolve(shard, listen.IsWildcard() ? Address{"localhost"} : listen), network,
            incarnation};
  }
};

// A coordinator and the server's own shard, from their start or a checkpoint until the job ends or
// a shard is lost. Moves the weights between the members and the run folder.
class Incarnation {
 public:
  // `folder` must outlive the incarnation.
  Incarnation(ServerOptions options, RunFolder& folder, std::shared_ptr<TraceFile> trace,
              std::optional<StoredCheckpoint> resume);
  ~Incarnation();

  // Reads and writes what the coordinator asks for, until the coordinator ends.
  Termination Run();

  CoordinatorHost& host() { return host_; }
  // Null until the shard is set up.
  std::shared_ptr<Shard> shard() { return shard_.shard(); }

 private:
  absl::Status Restore(const RestoreShards& request);
  absl::Status Write(const WriteCheckpoint& request);
  // Reads the untrained tensors of the snapshot that is on its way, and leaves `use` the rest.
  absl::Status ReceiveSnapshot(
      const v1::Schema& schema,
      const std::function<absl::Status(UntrainedBytes, SnapshotSource&)>& use);
  absl::Status Finish(const IoRequest& request);
  absl::Status Save(const IoRequest& request);
  absl::Status Pull(const SaveModel& request, const Layout& layout, ChunkSink& sink);
  absl::Status FetchTables(const SaveModel& request, const Layout& layout, ChunkSink& sink);
  // An entry for each shard. The entry for the server's own shard is empty.
  std::vector<std::optional<StateLink>> LinksTo(const v1::WorkerSetup& setup) const;

  const ServerOptions options_;
  RunFolder& folder_;
  const std::optional<StoredCheckpoint> resume_;
  UntrainedCache untrained_{resume_ ? resume_->untrained : UntrainedBytes()};
  CoordinatorHost host_;
  ShardMember shard_;
  PipeEnd<v1::ServeRequest, v1::ServeResponse> to_shard_;
  std::jthread shard_thread_;
  std::jthread serving_thread_;
};

}  // namespace gradsum
