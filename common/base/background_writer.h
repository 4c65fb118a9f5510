#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <string>

#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace gradsum {

// Does writes in order on a thread of its own, so that a full pipe, a paused terminal or a slow
// file system holds up nobody else. The thread is never joined, since a write may never return.
// So a write must own what it uses. Thread-safe.
class BackgroundWriter {
 public:
  static BackgroundWriter& ForStdout();
  static BackgroundWriter& ForStderr();
  static BackgroundWriter& ForFiles();

  void Post(std::function<void()> write);

  // Writes `text` to a descriptor, unless thousands of earlier texts are still waiting.
  void PostText(int descriptor, std::string text);

  // Waits for all writes, but gives up once the oldest has been waiting for `patience`. So a
  // writer that is stuck makes its callers wait only once. Returns whether all are done.
  bool Await(absl::Duration patience);

 private:
  struct Write {
    std::function<void()> run;
    absl::Time posted;
  };

  BackgroundWriter();
  [[noreturn]] void Run();

  absl::Mutex mutex_;
  // The write at the front is under way.
  std::deque<Write> writes_ ABSL_GUARDED_BY(mutex_);
  size_t done_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t texts_dropped_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradsum
