#include "server/coordinator/drift.h"

#include <cmath>
#include <map>

#include "common/base/status.h"

namespace gradsum {
namespace {

// Far more than rounding adds between two realignments, even for an optimizer in bf16.
constexpr double kMostDrift = 0.05;
constexpr double kNegligibleNorm = 1e-4;

bool Same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

absl::Status Differ(const v1::Fingerprint& one, const v1::Fingerprint& other,
                    const v1::TensorSpec& tensor) {
  return BadInput(
      "after the optimizer and the hooks, \"", tensor.names(0), "\" differs between ", one.device(),
      " and ", other.device(),
      ". They run on every device, and must do the same on each.\nFix: don't let them change the "
      "model by is_leader, the time, a file, a generator of their own, or an attribute that step "
      "sets from its samples. For a kernel that isn't repeatable, set deterministic: true");
}

}  // namespace

absl::StatusOr<Drift> MeasureDrift(const std::vector<v1::Fingerprint>& devices,
                                   const v1::Schema& schema) {
  Drift drift;
  const int parameters = schema.parameters_size();
  const int tensors = parameters + schema.untrained_size();
  std::map<std::string, const v1::Fingerprint*> first_of_kind;
  for (const v1::Fingerprint& device : devices) {
    if (device.sums_size() != tensors || device.norms_size() != tensors) {
      return absl::OutOfRangeError(device.device() + " sent a fingerprint of another model");
    }
    const auto [like, is_first] = first_of_kind.emplace(device.kind(), &device);
    const v1::Fingerprint& other = is_first ? devices.front() : *like->second;
    for (int i = 0; i < tensors; ++i) {
      if (Same(device.sums(i), other.sums(i)) && Same(device.norms(i), other.norms(i))) continue;
      const double allowed = kMostDrift * std::max(device.norms(i), other.norms(i));
      const double gap =
          Same(device.norms(i), other.norms(i)) ? 0 : std::abs(device.norms(i) - other.norms(i));
      if (!is_first || !std::isfinite(gap) || gap > allowed + kNegligibleNorm) {
        return Differ(other, device,
                      i < parameters ? schema.parameters(i) : schema.untrained(i - parameters));
      }
      drift.has_drifted = true;
    }
  }
  drift.has_unlike_devices = first_of_kind.size() > 1;
  return drift;
}

}  // namespace gradsum
