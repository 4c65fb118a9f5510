#pragma once

#include <set>
#include <string>

#include <absl/status/status.h>

#include "gradsum/v1/checkpoint.pb.h"

namespace gradsum {

// Whether --allow-change takes this key.
absl::Status CheckChangeKey(const std::string& key);

// Refuses a job that differs from the checkpoint's in a key that is not `allowed`, or that needs
// optimizer state which the checkpoint lacks. Workers' code and data are checked when they load.
absl::Status CheckMayResume(const v1::Checkpoint& checkpoint, const v1::Job& job,
                            const std::set<std::string>& allowed);

}  // namespace gradsum
