#include "common/step/timeline.h"

#include <algorithm>
#include <chrono>

namespace gradsum {
namespace {

constexpr int64_t kJoinedGapNanos = 100'000;

}  // namespace

int64_t SteadyNanos() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

void Timeline::Add(const std::string& lane, const char* name, int64_t begin) {
  if (!enabled_) return;
  absl::MutexLock lock(&mutex_);
  v1::Span*& last = last_[lane];
  if (last == nullptr || last->name() != name || begin > last->end() + kJoinedGapNanos) {
    last = spans_.add_spans();
    last->set_lane(lane);
    last->set_name(name);
    // A lane's spans may nest, but not cross.
    last->set_begin(std::max(begin, taken_until_[lane]));
  }
  last->set_end(SteadyNanos());
}

void Timeline::Adopt(const std::string& lane, const v1::Spans& spans) {
  absl::MutexLock lock(&mutex_);
  for (const v1::Span& span : spans.spans()) (*spans_.add_spans() = span).set_lane(lane);
}

v1::Spans Timeline::Take() {
  absl::MutexLock lock(&mutex_);
  for (const auto& [lane, span] : std::exchange(last_, {})) taken_until_[lane] = span->end();
  spans_.set_sent_at(SteadyNanos());
  return std::exchange(spans_, {});
}

}  // namespace gradsum
