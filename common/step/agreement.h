#pragma once

#include <absl/status/status.h>

#include "gradsum/v1/model.pb.h"

namespace gradsum {

// Checks that a worker loaded the job's model and data, or names the first difference. The order
// of the parameters may differ: each worker adopts the job's.
absl::Status CheckAgreement(const v1::Description& job, const v1::Description& worker);

}  // namespace gradsum
