#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include <absl/strings/str_format.h>
#include <absl/time/time.h>

namespace gradsum {

// How figures are shown to a person.

inline std::string FormatValue(double value) {
  const double size = std::abs(value);
  if (size >= 1e6 || (size > 0 && size < 1e-3)) return absl::StrFormat("%.3e", value);
  return absl::StrFormat("%.4f", value);
}

inline std::string FormatRate(double rate) {
  return absl::StrFormat("%.*f", rate < 10 ? 2 : 0, rate);
}

inline std::string FormatClock(absl::Duration duration) {
  const int64_t seconds = absl::ToInt64Seconds(duration + absl::Milliseconds(500));
  if (seconds < 3600) return absl::StrFormat("%d:%02d", seconds / 60, seconds % 60);
  return absl::StrFormat("%d:%02d:%02d", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

}  // namespace gradsum
