#pragma once

#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include "gradsum/v1/status.pb.h"

namespace gradsum {

// "training"
inline std::string NameOf(v1::JobStatus::State state) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::JobStatus::State_Name(state), "STATE_"));
}

}  // namespace gradsum
