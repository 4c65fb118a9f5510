#pragma once

#include <filesystem>
#include <memory>
#include <thread>

#include <absl/status/statusor.h>

#include "common/wire/shard_link.h"
#include "server/coordinator_host.h"
#include "server/rpc/listener.h"
#include "server/run_folder.h"
#include "server/shard_member.h"

namespace gradsum {

// A job's coordinator and first shard.
class JobServer {
 public:
  struct Options {
    v1::Job job;
    std::filesystem::path out;
    Address listen;
    Coordinator::Options coordinator;
    // The CUDA device for this process's shard, or -1. Only this process can then reach the shard.
    int shard_gpu = -1;
  };

  static absl::StatusOr<std::unique_ptr<JobServer>> Start(const Options& options);
  ~JobServer();

  // Returns when the job has ended, the model is written and the members are gone.
  absl::Status RunToEnd();

  // Ends the job with an error. Any thread may call it.
  void Abort(const absl::Status& status) { host_.End(status); }

  bool TrainingHasBegun() { return host_.TrainingHasBegun(); }
  const Address& address() const { return listener_->address(); }

  // For a worker in this process. The link is there once the worker has been sent its setup.
  std::unique_ptr<WorkStream> OpenLocalWorkStream() const;
  std::unique_ptr<ShardLink> LinkToOwnShard();

 private:
  explicit JobServer(const Options& options);

  Address AddressOf(const v1::Endpoint& shard) const;
  void ServeShard(MessageStream<v1::ServeRequest, v1::ServeResponse>& stream);
  absl::Status Save(const SaveModel& save, const KeptStore& kept);

  const Address listen_;
  std::unique_ptr<RunFolder> folder_;
  CoordinatorHost host_;
  ShardMember shard_;
  std::jthread shard_thread_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace gradsum
