#pragma once

#include <functional>
#include <thread>
#include <utility>

#include <absl/synchronization/notification.h>
#include <absl/time/time.h>

namespace gradsum {

// Calls a function twenty times a second, on a thread of its own, for as long as it lives.
class Periodic {
 public:
  static constexpr absl::Duration kInterval = absl::Milliseconds(50);

  explicit Periodic(std::function<void()> tick)
      : thread_([this, tick = std::move(tick)] {
          while (!ended_.WaitForNotificationWithTimeout(kInterval)) tick();
        }) {}
  ~Periodic() { ended_.Notify(); }

 private:
  absl::Notification ended_;
  std::jthread thread_;
};

}  // namespace gradsum
