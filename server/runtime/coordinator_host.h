#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <sstream>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include "common/base/blocking_queue.h"
#include "common/base/message_stream.h"
#include "common/protocol/timeline.h"
#include "server/coordinator/coordinator.h"
#include "server/metrics/latest_results.h"
#include "server/metrics/progress.h"
#include "server/metrics/run_logs.h"
#include "server/metrics/trace_file.h"
#include "server/runtime/disk_port.h"

namespace gradsum {

// Runs the Coordinator in the real world: feeds it the members' messages, one at a time on the
// thread that read them, and carries out its commands. Thread-safe.
class CoordinatorHost {
 public:
  // Called when training begins.
  using LogOpener = std::function<absl::StatusOr<RunLogs>(const TrainingBegins&)>;

  CoordinatorHost(std::unique_ptr<Coordinator> coordinator, LogOpener open_log,
                  std::shared_ptr<TraceFile> trace = nullptr);

  // Each returns when its stream ends. `first` has been read from it already.
  void ServeWorker(MessageStream<v1::WorkRequest, v1::WorkResponse>& stream);
  void ServeShard(MessageStream<v1::ServeRequest, v1::ServeResponse>& stream,
                  v1::ServeRequest first);

  // Waits for the next request, or for the end.
  std::variant<IoRequest, Termination> AwaitIoRequest();

  // Tells every member, and any that comes later, how its part ends. Gives them up to `patience`
  // to hang up.
  void SendOff(const Termination& termination, absl::Duration patience);

  bool TrainingHasBegun();
  // The description of the task that training began with. Nothing until training begins.
  std::optional<v1::Description> Model();
  v1::JobStatus Status();
  // As RunLogs::FlushAll.
  absl::Status FlushLog();

  DiskPort& disk() { return disk_; }

  // These call Coordinator's methods of the same names.
  void Tick();
  void RequestModel();
  void OnCheckpointEnded(const absl::Status& status);
  void StopEarly(Termination termination);
  void End(Termination termination);

 private:
  // A member's messages go through a queue, so one that is slow to read holds up nobody else.
  template <typename Tell>
  struct Outboxes {
    std::map<MemberId, BlockingQueue<Tell>*> open;
    // Set once these members are being sent off.
    std::optional<Tell> farewell;
  };

  template <typename In, typename Out, typename Tell>
  void Serve(MessageStream<In, Out>& stream, In message, Outboxes<Tell>& outboxes,
             Commands (Coordinator::*handle)(MemberId, const In&));
  template <typename Tell>
  void SendOff(Outboxes<Tell>& outboxes, const Termination& termination, absl::Duration patience);
  void Execute(Commands commands) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Begin(const TrainingBegins& begins) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Log(Record record, int64_t committed_at) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Trace(const std::string& process, const v1::Spans& spans)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const LogOpener open_log_;
  // Written in the background.
  const std::shared_ptr<TraceFile> trace_;

  DiskPort disk_;
  absl::Mutex mutex_;
  const std::unique_ptr<Coordinator> coordinator_ ABSL_PT_GUARDED_BY(mutex_);
  // The coordinator's time, and when on the steady clock it last advanced.
  absl::Duration now_ ABSL_GUARDED_BY(mutex_);
  int64_t ticked_at_ ABSL_GUARDED_BY(mutex_) = SteadyNanos();
  MemberId last_member_ ABSL_GUARDED_BY(mutex_) = 0;
  // Also guarded by mutex_.
  Outboxes<TellWorker> workers_;
  Outboxes<TellShard> shards_;
  std::optional<RunLogs> logs_ ABSL_GUARDED_BY(mutex_);
  LatestResults results_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Description> model_ ABSL_GUARDED_BY(mutex_);
  // What `progress_` has yet to show.
  std::ostringstream screen_ ABSL_GUARDED_BY(mutex_);
  std::optional<Progress> progress_ ABSL_GUARDED_BY(mutex_);
  std::optional<Bottleneck> bottleneck_ ABSL_GUARDED_BY(mutex_);
  // When each worker got its last assignment, on the steady clock.
  std::map<MemberId, int64_t> assigned_at_ ABSL_GUARDED_BY(mutex_);
  // When the first piece of the evaluation under way was given out, or 0.
  int64_t evaluation_began_at_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<IoRequest> io_requests_ ABSL_GUARDED_BY(mutex_);
  std::optional<Termination> ending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsum
