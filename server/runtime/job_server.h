#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include <absl/status/statusor.h>

#include "common/rpc/row_link.h"
#include "common/rpc/shard_link.h"
#include "server/prometheus/metrics_endpoint.h"
#include "server/rpc/listener.h"
#include "server/runtime/incarnation.h"

namespace gradsum {

// A job's coordinator and first shard. When a shard is lost, it sends every member away to rejoin
// and starts over from the last checkpoint, just as a restarted server would.
class JobServer {
 public:
  static absl::StatusOr<std::unique_ptr<JobServer>> Start(ServerOptions options);
  ~JobServer();

  // Returns when the job has ended or a stop signal has come, and the members are gone.
  absl::Status RunToEnd();

  // Saves a checkpoint and ends the job, unless it has ended already. Any thread may call it.
  void Abort(const absl::Status& status) { current()->host().StopEarly({status}); }

  // Whether the job has ended only so as to start again. The caller of RunToEnd must then restart
  // the members that can't rejoin.
  bool must_restart() const { return must_restart_; }

  bool TrainingHasBegun() { return current()->host().TrainingHasBegun(); }
  const Address& address() const { return listener_->address(); }
  // Includes the credentials that the server accepts.
  const Network& network() const { return options_.network; }

  // For one worker in this process. The link is there once the worker has been sent its setup.
  std::unique_ptr<WorkStream> OpenLocalWorkStream();
  std::unique_ptr<ShardLink> LinkToOwnShard();
  std::unique_ptr<RowLink> LinkToOwnRows();

 private:
  explicit JobServer(ServerOptions options) : options_(std::move(options)) {}

  absl::Status Incarnate();
  std::shared_ptr<Incarnation> current();
  v1::JobStatus Status();
  void Linger() const;
  absl::StatusOr<v1::IntroduceResponse> Introduce() const;
  absl::Status CheckReachable(const v1::Endpoint& shard) const;
  void ServeShard(MessageStream<v1::ServeRequest, v1::ServeResponse>& stream);

  const ServerOptions options_;
  std::unique_ptr<RunFolder> folder_;
  std::shared_ptr<TraceFile> trace_;
  // Set so that members which are to wait for the next server don't join this server again.
  std::atomic<bool> going_away_ = false;
  std::atomic<int64_t> rollbacks_ = 0;
  std::atomic<bool> must_restart_ = false;
  // The description of the task in the last incarnation that began training.
  std::optional<v1::Description> identity_;

  absl::Mutex mutex_;
  std::shared_ptr<Incarnation> current_ ABSL_GUARDED_BY(mutex_);

  PipeEnd<v1::WorkRequest, v1::WorkResponse> to_local_worker_;
  std::jthread local_worker_thread_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<MetricsEndpoint> metrics_;
};

}  // namespace gradsum
