#pragma once

#include <deque>
#include <optional>
#include <utility>

#include <absl/synchronization/mutex.h>

namespace gradsum {

// Hands items from any threads to any others. The queue is unbounded: the protocols that
// use it limit what can be outstanding.
template <typename T>
class BlockingQueue {
 public:
  // Returns false, dropping the item, after Close.
  bool Push(T item) {
    absl::MutexLock lock(&mutex_);
    if (closed_) return false;
    items_.push_back(std::move(item));
    return true;
  }

  // Waits for an item. Returns nothing once the queue is closed and empty.
  std::optional<T> Pop() {
    absl::MutexLock lock(&mutex_, absl::Condition(this, &BlockingQueue::CanPop));
    if (items_.empty()) return std::nullopt;
    T item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  // Waits for at most `timeout`, and returns whether Pop would then have returned at once.
  bool AwaitItem(absl::Duration timeout) {
    absl::MutexLock lock(&mutex_);
    return mutex_.AwaitWithTimeout(absl::Condition(this, &BlockingQueue::CanPop), timeout);
  }

  void Close() {
    absl::MutexLock lock(&mutex_);
    closed_ = true;
  }

 private:
  bool CanPop() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !items_.empty(); }

  absl::Mutex mutex_;
  std::deque<T> items_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradsum
