#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include <absl/synchronization/mutex.h>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

// On a clock that all processes of a host share.
int64_t SteadyNanos();

inline double SecondsBetween(int64_t begin, int64_t end) {
  return static_cast<double>(end - begin) / 1e9;
}

// Collects spans for the job's trace, once it is enabled. Thread-safe from then on.
class Timeline {
 public:
  // A span that lasts as long as this object. `lane` must outlive the object.
  class Scope {
   public:
    Scope(Timeline& timeline, const char* lane, const char* name)
        : timeline_(timeline), lane_(lane), name_(name) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { timeline_.Add(lane_, name_, begin_); }

    double seconds() const { return SecondsBetween(begin_, SteadyNanos()); }

   private:
    Timeline& timeline_;
    const char* lane_;
    const char* name_;
    const int64_t begin_ = SteadyNanos();
  };

  // Spans that nest need kKeepApart. With kJoinRuns, a span extends the last span of its lane if
  // that has just ended, so a run of chunks takes one span even if several threads work on it.
  enum class Mode : uint8_t { kOff, kKeepApart, kJoinRuns };

  void Enable(Mode mode) { mode_ = mode; }

  // The span ends now.
  void Add(const std::string& lane, const char* name, int64_t begin);
  // Takes over a device's spans.
  void Adopt(const std::string& lane, const v1::Spans& spans);

  // Moves the spans so far to `message`, which should be sent at once.
  template <typename Message>
  void AttachTo(Message& message) {
    if (mode_ != Mode::kOff) *message.mutable_spans() = Take();
  }

 private:
  v1::Spans Take();

  Mode mode_ = Mode::kOff;
  absl::Mutex mutex_;
  v1::Spans spans_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, v1::Span*> last_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsum
