#pragma once

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>

#include "common/base/blocking_queue.h"
#include "common/base/child_process.h"
#include "common/protocol/socket_stream.h"
#include "worker/agent/events.h"
#include "worker/collective/device_barrier.h"
#include "worker/devices/device_choice.h"
#include "worker/devices/device_stream.h"

namespace gradsum {

using AgentInbox = BlockingQueue<AgentEvent>;

// A worker's devices. The first runs in this process, and each other in a child process, because
// threads would share the random generators. Whatever they say lands in the inbox.
class DevicePool {
 public:
  // The hidden flag that makes `command` run one device, on ChildProcess::kInheritedFd.
  static constexpr char kDeviceFlag[] = "--device-process";

  // Call it on the main thread.
  static absl::StatusOr<std::unique_ptr<DevicePool>> Start(const Devices& devices,
                                                           std::vector<std::string> command);
  ~DevicePool() { Dismiss(); }

  int size() const { return static_cast<int>(devices_.size()); }
  const Devices& devices() const { return devices_; }
  std::string Name(int rank) const { return DeviceName(devices_[rank], rank); }

  const DeviceBarrier& barrier() const { return barrier_; }
  AgentInbox& inbox() { return inbox_; }
  // What the first device reads and writes.
  StreamToAgent& first_device() { return first_; }

  // A failure to send shows up in the inbox.
  void Send(int rank, const v1::DeviceOrder& order);

  // Call it at every `interval`, from one thread. Notices a child that has died, and kills one
  // that a signal has kept stopped for `limit`. Both are a DeviceFault. Counting calls, not the
  // clock, spares one that was stopped and continued along with this process.
  void Watch(absl::Duration interval, absl::Duration limit);

  // Ends every device's stream. Any thread may call it.
  void Dismiss();

 private:
  class FirstDevice final : public StreamToAgent {
   public:
    explicit FirstDevice(AgentInbox& inbox) : inbox_(inbox) {}
    bool Read(v1::DeviceOrder& order) override;
    bool Write(const v1::DeviceEvent& event) override { return inbox_.Push(FromDevice{0, event}); }
    void Close() override { orders.Close(); }

    BlockingQueue<v1::DeviceOrder> orders;

   private:
    AgentInbox& inbox_;
  };
  using StreamToDevice = SocketStream<v1::DeviceEvent, v1::DeviceOrder>;
  struct Child {
    std::unique_ptr<ChildProcess> process;
    std::unique_ptr<StreamToDevice> stream;
    absl::Duration frozen_for;
    std::jthread reader;
  };

  DevicePool(Devices devices, DeviceBarrier barrier)
      : devices_(std::move(devices)), barrier_(std::move(barrier)) {}
  void Listen(int rank, Child& child);

  const Devices devices_;
  const DeviceBarrier barrier_;
  AgentInbox inbox_;
  FirstDevice first_{inbox_};
  // From rank 1.
  std::vector<std::unique_ptr<Child>> children_;
};

}  // namespace gradsum
