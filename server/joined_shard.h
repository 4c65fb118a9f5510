#pragma once

#include <optional>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "common/wire/address.h"

namespace gradsum {

struct JoinOptions {
  Address coordinator;
  // By default a free port: on loopback if the coordinator listens there, else on every address.
  std::optional<Address> listen;
  // Where workers find this shard. By default where it listens.
  std::optional<Address> advertise;
  absl::Duration connect_timeout;
};

// Serves as one more shard of a job, until the job ends.
absl::Status RunJoinedShard(const JoinOptions& options);

}  // namespace gradsum
