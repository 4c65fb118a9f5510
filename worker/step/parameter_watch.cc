#include "worker/step/parameter_watch.h"

#include <set>

namespace gradsum {
namespace {

constexpr int64_t kFirstSteps = 4;
// A prime, so that it also meets changes that come every so many steps.
constexpr int64_t kPeriod = 97;

// The sum of the elements' bits, with overflow. It needs no copy, and no rounding hides a change.
at::Tensor Checksum(const at::Tensor& tensor) {
  const int64_t bytes = tensor.element_size();
  const at::ScalarType bits = bytes == 8   ? at::kLong
                              : bytes == 4 ? at::kInt
                              : bytes == 2 ? at::kShort
                                           : at::kByte;
  return tensor.detach().view(bits).sum(bits);
}

}  // namespace

ParameterWatch::ParameterWatch(const std::vector<Workload::Entry>& state) {
  std::set<const c10::TensorImpl*> seen;
  for (const Workload::Entry& entry : state) {
    if (entry.is_buffer || !seen.insert(entry.tensor.unsafeGetTensorImpl()).second) continue;
    watched_.push_back({.name = entry.name, .tensor = entry.tensor, .is_sparse = entry.is_sparse});
  }
}

void ParameterWatch::BeginStep(bool with_frozen) {
  ++steps_;
  with_frozen_ = with_frozen;
  for (Watched& watched : watched_) {
    if (!Covers(watched)) continue;
    watched.version = watched.tensor._version();
    // A frozen one's checksum holds for good, and so also shows changes in the steps between.
    if (!watched.checksum.defined() ||
        (watched.tensor.requires_grad() && ComparesValues(watched))) {
      watched.checksum = Checksum(watched.tensor);
    }
  }
}

std::vector<std::string> ParameterWatch::EndStep() const {
  std::vector<std::string> names;
  for (const Watched& watched : watched_) {
    if (!Covers(watched)) continue;
    if (watched.version != watched.tensor._version() ||
        (ComparesValues(watched) && !watched.checksum.equal(Checksum(watched.tensor)))) {
      names.push_back(watched.name);
    }
  }
  return names;
}

bool ParameterWatch::Covers(const Watched& watched) const {
  return with_frozen_ || watched.tensor.requires_grad();
}

bool ParameterWatch::ComparesValues(const Watched& watched) const {
  return steps_ <= kFirstSteps || (steps_ % kPeriod == 0 && !watched.is_sparse);
}

}  // namespace gradsum
