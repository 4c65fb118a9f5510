#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

// Streams of any kind of GPU.

namespace gradsum {

// The stream on which the calling thread's operations run.
inline c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline c10::Stream SideStream(c10::Device device, bool high_priority = false) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, high_priority);
}

// Later work on `follower` waits for what is on `leader` now. The host doesn't wait.
inline void Follow(const c10::Stream& follower, const c10::Stream& leader) {
  c10::Event event(leader.device_type());
  event.record(leader);
  event.block(follower);
}

}  // namespace gradsum
