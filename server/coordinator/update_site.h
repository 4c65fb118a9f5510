#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// Where the optimizer runs.
struct UpdateSite {
  bool on_devices = false;
  // Completes "because ...". Empty for the shards.
  std::string reason;
};

// Resolves the job's `update`, never by timing. `mode_allows_devices` is the consistency policy's
// word. kInvalidArgument if the job and its task don't agree on the optimizer or its place.
absl::StatusOr<UpdateSite> ChooseUpdateSite(const v1::Job& job, const v1::Description& task,
                                            bool mode_allows_devices, bool prefers_devices);

}  // namespace gradsum
