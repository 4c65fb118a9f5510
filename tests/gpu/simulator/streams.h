#pragma once

#include <cstdint>
#include <functional>
#include <mutex>

#include <c10/core/Stream.h>

// The simulated GPUs' devices, streams and events. Work runs at once, on the calling thread. What
// is simulated is what a real GPU would guarantee about its order: each stream and the host have a
// vector clock, which only a wait advances. So a missing wait shows in every run, not by luck.

namespace gradsum::simulator {

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

// Guards all of the simulator's state.
std::unique_lock<std::recursive_mutex> Lock();

// $SIMULATED_GPUS, or else 2.
int CountDevices();
c10::Device CurrentDevice();
c10::Stream CurrentStream(c10::Device device);

// A piece of work on a stream.
struct Work {
  c10::Stream stream;
  uint64_t tick = 0;
};

Work Enqueue(const c10::Stream& stream);
Work LastWorkOn(const c10::Stream& stream);

// Whether `work` is sure to be over before whatever `stream` is given next.
bool Precedes(const Work& work, const c10::Stream& stream);
bool HostHasWaitedFor(const Work& work);

// Calls `effect` when the host first waits for `work`.
void OnCompletion(const Work& work, std::function<void()> effect);

// What this process has asked of its GPU so far.
struct Traffic {
  // Times that a thread has blocked for work that no earlier block had covered. A query, which only
  // looks whether work is over, doesn't count.
  int64_t host_syncs = 0;
  int64_t bytes_to_host = 0;
  int64_t bytes_to_device = 0;
};
// Use it under Lock.
Traffic& TrafficSoFar();

// Registers the above with LibTorch.
void RegisterStreams();

}  // namespace gradsum::simulator
