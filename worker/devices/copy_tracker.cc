#include "worker/devices/copy_tracker.h"

#include <utility>

#include <absl/time/clock.h>
#include <c10/core/DeviceGuard.h>

#include "common/base/futex.h"
#include "common/tensor/guard.h"

namespace gradsum {
namespace {

// Every device has queued its work before anyone waits for it, so only a fault takes long.
constexpr absl::Duration kDeadline = absl::Minutes(10);
constexpr absl::Duration kPollInterval = absl::Microseconds(20);
constexpr absl::Duration kFailureInterval = absl::Milliseconds(50);

}  // namespace

CopyTracker::CopyTracker(c10::Device device, MutableBytes memory,
                         std::function<void()> check_health)
    : has_failed_(reinterpret_cast<Counter*>(memory.data())),
      check_health_(std::move(check_health)),
      watcher_([this, device] {
        try {
          // Even destroying an event would otherwise make a context on GPU 0.
          const c10::DeviceGuard guard(device);
          Watch();
        } catch (...) {
          absl::MutexLock lock(&mutex_);
          failure_ = std::current_exception();
          Abort();
        }
      }) {}

CopyTracker::~CopyTracker() {
  is_stopping_ = true;
  copies_.Close();
}

void CopyTracker::Track(int counter, const c10::Stream& stream) {
  Copy copy = {counter, c10::Event(stream.device_type())};
  copy.event.record(stream);
  ++counters_[counter];
  copies_.Push(std::move(copy));
}

void CopyTracker::Watch() {
  while (const std::optional<Copy> copy = copies_.Pop()) {
    // Polled, because a blocking wait would never see NCCL's asynchronous errors.
    while (!copy->event.query()) {
      if (is_stopping_) return;
      check_health_();
      absl::SleepFor(kPollInterval);
    }
    if (--counters_[copy->counter] == 0) AnnounceChange(counters_[copy->counter]);
  }
}

void CopyTracker::Await(int counter) {
  const absl::Time deadline = absl::Now() + kDeadline;
  while (*has_failed_ == 0) {
    const uint32_t copies = counters_[counter];
    if (copies == 0) return;
    if (absl::Now() > deadline) {
      ThrowIfError(absl::AbortedError("the GPUs did not finish a copy in 10 minutes"));
    }
    AwaitChange(counters_[counter], copies, kFailureInterval);
  }
  absl::MutexLock lock(&mutex_);
  if (failure_) std::rethrow_exception(failure_);
  ThrowIfError(absl::AbortedError("one of the worker's GPUs has failed, or was disconnected"));
}

}  // namespace gradsum
