#pragma once

#include <cstdint>
#include <memory>
#include <variant>

#include <absl/status/status.h>

#include "common/base/blocking_queue.h"
#include "common/step/protocol.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/device.pb.h"
#include "worker/devices/group_port.h"

namespace gradsum {

// Everything that a hub waits for comes through one queue, so that no wait can miss bad news.

struct FromDevice {
  int rank = 0;
  v1::DeviceEvent event;
};

// The first `size` floats of `version` are staged.
struct PullAdvanced {
  uint64_t version = 0;
  int64_t size = 0;
};

// Every shard has answered the pull of `version`.
struct PullEnded {
  uint64_t version = 0;
  bool whole = false;
};

// A device's process or a shard is gone. With kUnavailable, starting afresh may help.
struct Trouble {
  absl::Status status;
};

struct LinkConnected {};
struct AskedToLeave {};

using HubEvent =
    std::variant<v1::WorkResponse, FromDevice, std::shared_ptr<GroupPort>, PullAdvanced, PullEnded,
                 Trouble, LinkConnected, AskedToLeave, Parting>;
using HubInbox = BlockingQueue<HubEvent>;

}  // namespace gradsum
