#include "worker/hub/round.h"

#include <utility>

#include "common/base/status.h"
#include "common/step/tally.h"

namespace gradsum {

std::optional<v1::BucketReady> Round::Add(const v1::BucketReady& bucket) {
  OpenBucket& open = buckets_.try_emplace(bucket.bucket(), OpenBucket{bucket}).first->second;
  for (size_t i = 0; i < bucket.used().size(); ++i) {
    (*open.joined.mutable_used())[i] |= bucket.used()[i];
  }
  if (++open.devices < devices_) return std::nullopt;
  return std::move(buckets_.extract(bucket.bucket()).mapped().joined);
}

v1::RowGradients Round::TakeRowGradients() {
  v1::RowGradients all;
  for (auto& [device, own] : row_gradients_) {
    for (v1::Rows& rows : *own.mutable_tables()) *all.add_tables() = std::move(rows);
  }
  return all;
}

absl::StatusOr<v1::Report> Round::TotalReport() const {
  v1::Report total;
  for (const auto& [device, share] : reports_) GRADSUM_RETURN_IF_ERROR(AddReport(total, share));
  total.set_attempt(attempt_);
  total.clear_seconds();
  total.clear_memory();
  for (const auto& [device, share] : reports_) {
    total.mutable_seconds()->MergeFrom(share.seconds());
    total.mutable_memory()->MergeFrom(share.memory());
  }
  for (v1::DeviceSeconds& seconds : *total.mutable_seconds()) {
    seconds.set_network(seconds.network() + traffic_.seconds);
  }
  total.set_bytes_sent(traffic_.bytes);
  return total;
}

}  // namespace gradsum
