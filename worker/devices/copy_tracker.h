#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>

#include <absl/synchronization/mutex.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include "common/base/blocking_queue.h"
#include "common/base/bytes.h"

namespace gradsum {

// Tells the agent's process when the copies of all of a worker's GPUs have ended. Each GPU's
// process has one, whose thread watches that GPU, so that no device's own thread waits.
// Thread-safe.
class CopyTracker {
 public:
  static int64_t BytesFor(int counters) { return (counters + 1) * int64_t{sizeof(Counter)}; }

  // All trackers of a worker share `memory`, which starts as zeros. `check_health` throws once a
  // copy might never end.
  CopyTracker(c10::Device device, MutableBytes memory, std::function<void()> check_health);
  ~CopyTracker();

  // Counts the work that is now on `stream` as one more copy under way.
  void Track(int counter, const c10::Stream& stream);
  // Returns once no GPU has a copy under way on this counter. Throws if a GPU has failed.
  void Await(int counter);
  // Makes Await throw from now on, in every process.
  void Abort() { *has_failed_ = 1; }

 private:
  using Counter = std::atomic<uint32_t>;
  struct Copy {
    int counter = 0;
    c10::Event event;
  };

  void Watch();

  Counter* const has_failed_;
  Counter* const counters_ = has_failed_ + 1;
  const std::function<void()> check_health_;
  std::atomic<bool> is_stopping_ = false;
  BlockingQueue<Copy> copies_;
  absl::Mutex mutex_;
  // Set if this process's GPU is the one that failed.
  std::exception_ptr failure_ ABSL_GUARDED_BY(mutex_);
  std::jthread watcher_;
};

}  // namespace gradsum
