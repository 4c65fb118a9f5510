#include "tests/gpu/simulator/streams.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <list>
#include <string>
#include <utility>

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "tests/gpu/simulator/memory.h"

namespace gradsum::simulator {
namespace {

constexpr int kMostDevices = 8;
constexpr int kMostStreams = 32;

// For each stream, the last of its work that is known to be over.
using Clock = std::array<uint64_t, kMostStreams>;

struct Clocks {
  std::array<Clock, kMostStreams> of_stream = {};
  Clock of_host = {};
  // The same, but for what queries have shown.
  Clock of_syncs = {};
  Traffic traffic;
  std::list<std::pair<Work, std::function<void()>>> completions;
  int side_streams = 0;
};

// Never destroyed: threads use tensors until the very end.
Clocks& State() {
  static auto* clocks = new Clocks;
  return *clocks;
}

thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kMostDevices> current_streams = {};

// Each device's default stream has the id 0. The others have ids from kMostDevices.
size_t IndexOf(const c10::Stream& stream) {
  return stream.id() == 0 ? stream.device_index() : stream.id();
}

Clock& ClockOf(const c10::Stream& stream) { return State().of_stream[IndexOf(stream)]; }

void Advance(Clock& clock, const Clock& other) {
  for (int i = 0; i < kMostStreams; ++i) clock[i] = std::max(clock[i], other[i]);
}

void WaitOnHost(const Clock& clock) {
  const auto lock = Lock();
  Advance(State().of_host, clock);
  State().completions.remove_if([](const auto& completion) {
    if (!HostHasWaitedFor(completion.first)) return false;
    completion.second();
    return true;
  });
}

void BlockOnHost(const Clock& clock) {
  const auto lock = Lock();
  const Clock before = State().of_syncs;
  Advance(State().of_syncs, clock);
  if (State().of_syncs != before) ++State().traffic.host_syncs;
  WaitOnHost(clock);
}

c10::Device Resolved(c10::Device device) { return device.has_index() ? device : CurrentDevice(); }

// An event is a copy of a clock. Asking whether work is over counts as waiting for it.
class GuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(CountDevices());
  }

  c10::Device getDevice() const override { return CurrentDevice(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = CurrentDevice();
    setDevice(device);
    return before;
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < deviceCount(), "there is no ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = Resolved(device).index();
  }

  c10::Stream getStream(c10::Device device) const override { return CurrentStream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, Resolved(device));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    const auto lock = Lock();
    const int id = kMostDevices + State().side_streams++ % (kMostStreams - kMostDevices);
    return c10::Stream(c10::Stream::UNSAFE, Resolved(device), id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = CurrentStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  void synchronizeStream(const c10::Stream& stream) const override { BlockOnHost(ClockOf(stream)); }
  bool queryStream(const c10::Stream& stream) const override {
    WaitOnHost(ClockOf(stream));
    return true;
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override {
    for (const Clock& clock : State().of_stream) BlockOnHost(clock);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    RecordStream(data.get(), stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    const auto lock = Lock();
    if (*event == nullptr) *event = new Clock;
    *static_cast<Clock*>(*event) = ClockOf(stream);
  }
  void block(void* event, const c10::Stream& stream) const override {
    const auto lock = Lock();
    if (event != nullptr) Advance(ClockOf(stream), *static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) BlockOnHost(*static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    if (event != nullptr) WaitOnHost(*static_cast<Clock*>(event));
    return true;
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Clock*>(event);
  }
};

}  // namespace

std::unique_lock<std::recursive_mutex> Lock() {
  static auto* mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

int CountDevices() {
  static const int count = [] {
    const char* setting = std::getenv("SIMULATED_GPUS");
    return setting != nullptr ? std::min(std::stoi(setting), kMostDevices) : 2;
  }();
  return count;
}

c10::Device CurrentDevice() { return {kDeviceType, current_device}; }

c10::Stream CurrentStream(c10::Device device) {
  device = Resolved(device);
  return c10::Stream(c10::Stream::UNSAFE, device, current_streams[device.index()]);
}

Work Enqueue(const c10::Stream& stream) {
  const auto lock = Lock();
  return {stream, ++ClockOf(stream)[IndexOf(stream)]};
}

Work LastWorkOn(const c10::Stream& stream) {
  const auto lock = Lock();
  return {stream, ClockOf(stream)[IndexOf(stream)]};
}

bool Precedes(const Work& work, const c10::Stream& stream) {
  const auto lock = Lock();
  return ClockOf(stream)[IndexOf(work.stream)] >= work.tick || HostHasWaitedFor(work);
}

bool HostHasWaitedFor(const Work& work) {
  const auto lock = Lock();
  return State().of_host[IndexOf(work.stream)] >= work.tick;
}

void OnCompletion(const Work& work, std::function<void()> effect) {
  const auto lock = Lock();
  State().completions.emplace_back(work, std::move(effect));
}

Traffic& TrafficSoFar() { return State().traffic; }

void RegisterStreams() { c10::impl::DeviceGuardImplRegistrar(kDeviceType, new GuardImpl); }

}  // namespace gradsum::simulator
