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

// What a fingerprint's entry stands for.
std::string NameOfEntry(int entry, const v1::Schema& schema) {
  const int untrained = entry - schema.parameters_size();
  if (untrained == schema.untrained_size()) return "a tensor in the task's checkpointed";
  if (untrained > schema.untrained_size()) return "the set of modules in eval mode";
  return '"' + (untrained < 0 ? schema.parameters(entry) : schema.untrained(untrained)).names(0) +
         '"';
}

absl::Status Differ(const v1::Fingerprint& one, const v1::Fingerprint& other,
                    const std::string& what) {
  return BadInput(
      "after the optimizer and the hooks, ", what, " differs between ", one.device(), " and ",
      other.device(),
      ". They run on every device, and must do the same on each.\nFix: don't let them change the "
      "model by is_leader, the time, a file, a generator of their own, or an attribute that step "
      "sets from its samples. For a kernel that isn't repeatable, set deterministic: true");
}

}  // namespace

absl::StatusOr<Drift> MeasureDrift(const std::vector<v1::Fingerprint>& devices,
                                   const v1::Schema& schema) {
  Drift drift;
  const int least = schema.parameters_size() + schema.untrained_size();
  std::map<std::string, const v1::Fingerprint*> first_of_kind;
  for (const v1::Fingerprint& device : devices) {
    const int tensors = std::max(least, devices.front().sums_size());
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
        return Differ(other, device, NameOfEntry(i, schema));
      }
      drift.has_drifted = true;
    }
  }
  drift.has_unlike_devices = first_of_kind.size() > 1;
  return drift;
}

}  // namespace gradsum
