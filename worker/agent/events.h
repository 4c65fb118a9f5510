#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include <absl/status/status.h>

#include "common/protocol/protocol.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/device.pb.h"

// Everything that a WorkerAgent waits for is one of these, so that no wait can miss bad news.

namespace gradsum {

struct FromDevice {
  int rank = 0;
  v1::DeviceEvent event;
};

// A device's process is gone, or can no longer be trusted.
struct DeviceFault {
  absl::Status status;
};

struct ShardsConnected {};

// The first `buckets` buckets of the pull of `version` are in the host's memory. Only for GPUs.
struct BucketsArrived {
  uint64_t version = 0;
  int buckets = 0;
};

// Every shard has answered the pull of `version`.
struct PullEnded {
  uint64_t version = 0;
  bool whole = false;
};

// Rows for one device, or for all.
struct RowsArrived {
  std::optional<int> rank;
  v1::DeviceOrder order;
};

// A RowRequest has ended. kInvalidArgument means that a step has too many rows.
struct RowsEnded {
  absl::Status status;
  int64_t network_bytes = 0;
};

// A link to a shard is broken. With kUnavailable, joining again may help.
struct ShardFault {
  absl::Status status;
};

struct AskedToLeave {};

using ShardEvent =
    std::variant<ShardsConnected, BucketsArrived, PullEnded, RowsArrived, RowsEnded, ShardFault>;
using AgentEvent =
    std::variant<v1::WorkResponse, FromDevice, DeviceFault, ShardEvent, AskedToLeave, Termination>;

}  // namespace gradsum
