#include "common/protocol/timeline.h"

#include <chrono>

namespace gradsum {
namespace {

constexpr int64_t kJoinedGapNanos = 100'000;

}  // namespace

int64_t SteadyNanos() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

void Timeline::Add(const std::string& lane, const char* name, int64_t begin) {
  if (mode_ == Mode::kOff) return;
  absl::MutexLock lock(&mutex_);
  v1::Span*& last = last_[lane];
  if (last == nullptr || mode_ == Mode::kKeepApart || begin > last->end() + kJoinedGapNanos) {
    last = spans_.add_spans();
    last->set_lane(lane);
    last->set_name(name);
    last->set_begin(begin);
  }
  last->set_end(SteadyNanos());
}

void Timeline::Adopt(const std::string& lane, const v1::Spans& spans) {
  absl::MutexLock lock(&mutex_);
  for (const v1::Span& span : spans.spans()) (*spans_.add_spans() = span).set_lane(lane);
}

v1::Spans Timeline::Take() {
  absl::MutexLock lock(&mutex_);
  last_.clear();
  spans_.set_sent_at(SteadyNanos());
  return std::exchange(spans_, {});
}

}  // namespace gradsum
