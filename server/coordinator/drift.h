#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "gradsum/v1/state.pb.h"

namespace gradsum {

// How the models of devices that have made the same updates compare.
struct Drift {
  bool has_unlike_devices = false;
  // Unlike devices have rounded differently.
  bool has_drifted = false;
};

// kInvalidArgument if two devices differ by more than their hardware can explain, which for devices
// of one kind is not at all.
absl::StatusOr<Drift> MeasureDrift(const std::vector<v1::Fingerprint>& devices,
                                   const v1::Schema& schema);

}  // namespace gradsum
