#pragma once

#include <cstdint>

#include "common/protocol/timeline.h"
#include "gradsum/v1/step.pb.h"
#include "worker/devices/device_group.h"

namespace gradsum {

// A device's memory, read at most once a second so that short steps don't pay for it.
class MemoryGauge {
 public:
  explicit MemoryGauge(const Backend& backend) : backend_(backend) {}

  const v1::DeviceMemory& Read() {
    const int64_t now = SteadyNanos();
    if (read_at_ != 0 && SecondsBetween(read_at_, now) < 1) return memory_;
    read_at_ = now;
    const DeviceMemory memory = backend_.ReadMemory();
    memory_.set_used_bytes(memory.used_bytes);
    memory_.set_total_bytes(memory.total_bytes);
    return memory_;
  }

 private:
  const Backend& backend_;
  int64_t read_at_ = 0;
  v1::DeviceMemory memory_;
};

}  // namespace gradsum
