#pragma once

#include <map>
#include <optional>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include "common/base/blocking_queue.h"
#include "common/base/message_stream.h"
#include "server/coordinator/coordinator.h"
#include "server/metrics/metrics_log.h"
#include "server/metrics/progress.h"

namespace gradsum {

// Runs the Coordinator in the real world: feeds it the members' messages, one at a time on the
// thread that read them, and carries out its commands. Thread-safe.
class CoordinatorHost {
 public:
  using Saver = std::function<absl::Status(const SaveModel&, const KeptStore&)>;

  CoordinatorHost(v1::Job job, Coordinator::Options options);

  // Lets members in. Until then they wait.
  void Open(MetricsLog log);

  // Each returns when its stream ends. `first` has been read from it already.
  void ServeWorker(MessageStream<v1::WorkRequest, v1::WorkResponse>& stream);
  void ServeShard(MessageStream<v1::ServeRequest, v1::ServeResponse>& stream,
                  v1::ServeRequest first);

  // Waits for the job to end, calling `save` on the way, and then sends the members off.
  absl::Status RunToEnd(const Saver& save);

  bool TrainingHasBegun();

  // Ends the job, unless it has ended already.
  void End(const absl::Status& status);

 private:
  // A member's messages go through a queue, so one that is slow to read holds up nobody else.
  template <typename Out>
  struct Outboxes {
    std::map<MemberId, BlockingQueue<Out>*> open;
    // Set once these members are being sent off.
    std::optional<Out> farewell;
  };

  template <typename In, typename Out>
  void Serve(MessageStream<In, Out>& stream, In message, Outboxes<Out>& outboxes,
             Commands (Coordinator::*handle)(MemberId, const In&));
  template <typename Out>
  void SendOff(Outboxes<Out>& outboxes, const absl::Status& status);
  void Execute(Commands commands) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Log(const Record& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  Coordinator coordinator_ ABSL_GUARDED_BY(mutex_);
  MemberId last_member_ ABSL_GUARDED_BY(mutex_) = 0;
  // Also guarded by mutex_.
  Outboxes<v1::WorkResponse> workers_;
  Outboxes<v1::ServeResponse> shards_;
  std::optional<MetricsLog> log_ ABSL_GUARDED_BY(mutex_);
  std::optional<Progress> progress_ ABSL_GUARDED_BY(mutex_);
  std::optional<SaveModel> save_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsum
