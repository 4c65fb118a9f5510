#pragma once

#include <cstdint>

#include <absl/time/time.h>

#include "common/rpc/credentials.h"

namespace gradsum {

inline constexpr absl::Duration kLongestPeerTimeout = absl::Hours(24);

// What every connection of one process has in common.
struct Network {
  Credentials credentials;
  // A peer that freezes or is cut off is given up within this time.
  absl::Duration peer_timeout = absl::Seconds(15);
};

// What it takes to reach a shard.
struct ShardContact {
  Address address;
  Network network;
  uint64_t incarnation = 0;
};

}  // namespace gradsum
