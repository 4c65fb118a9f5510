#pragma once

#include <absl/time/time.h>

#include "common/wire/credentials.h"

namespace gradsum {

// What every connection of one process has in common.
struct Network {
  Credentials credentials;
  // A peer that freezes or is cut off is given up within this time.
  absl::Duration peer_timeout = absl::Seconds(15);
};

}  // namespace gradsum
