#pragma once

#include <absl/status/status.h>

#include "gradsum/v1/model.pb.h"

namespace gradsum {

// Whether a member that speaks this version of the protocol may join.
absl::Status CheckProtocol(int protocol);

// Checks that a worker loaded the job's model and data, or names the first difference. The order
// of the parameters may differ: each worker adopts the job's.
absl::Status CheckAgreement(const v1::Description& job, const v1::Description& worker);

}  // namespace gradsum
