#pragma once

#include <functional>
#include <optional>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "common/rpc/credentials.h"

namespace gradsum {

struct JoinOptions {
  Address coordinator;
  // By default a free port: on loopback if the coordinator listens there, else on every address.
  std::optional<Address> listen;
  // Where workers find this shard. By default where it listens.
  std::optional<Address> advertise;
  absl::Duration connect_timeout;
  Credentials credentials;
  // Told whether the shard is in touch with the coordinator.
  std::function<void(bool)> set_ready;
};

// Serves as one more shard of a job until it ends, starting afresh whenever the job does.
absl::Status RunJoinedShard(const JoinOptions& options);

}  // namespace gradsum
