#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include <absl/synchronization/notification.h>

namespace grpc {
class ServerCompletionQueue;
}

namespace gradsum {

// A server's completion queue, and a few threads that act on what completes. While one thread works
// on a message, another receives the next. If that has arrived already, the first thread takes it.
//
// gRPC's callback API would do the same, but in version 1.51 its threads sleep for 100 ms after
// each idle second, and a step is often longer than that.
class CallQueue {
 public:
  explicit CallQueue(std::unique_ptr<grpc::ServerCompletionQueue> queue);
  ~CallQueue();

  // Call it once the server has started.
  void Start();
  // Waits until every call has let go of its ticket. Call it after the server's Shutdown.
  void Drain();

  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }
  // Each call holds a copy for as long as it may start an operation. Not for use after Drain.
  const std::shared_ptr<void>& ticket() const { return ticket_; }

  // The tag for one operation. `on_done` hears whether the operation succeeded.
  static void* Tag(std::function<void(bool)> on_done);

 private:
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  absl::Notification tickets_returned_;
  std::shared_ptr<void> ticket_;
  std::vector<std::jthread> threads_;
};

// A service with methods that are served on a CallQueue.
class QueuedService {
 public:
  virtual void AcceptCalls(const CallQueue& queue) = 0;

 protected:
  ~QueuedService() = default;
};

}  // namespace gradsum
