#include "server/coordinator/snapshot_transfer.h"

#include <algorithm>

#include "common/protocol/snapshot.h"

namespace gradsum {

SnapshotTransfer::SnapshotTransfer(RunState& run, Membership& members,
                                   const v1::SnapshotRequest& request, MemberId source,
                                   const std::vector<MemberId>& receivers, v1::HeldState state)
    : run_(run),
      members_(members),
      id_(request.transfer()),
      source_(source),
      is_to_disk_(std::ranges::count(receivers, kDisk) > 0),
      state_(std::move(state)) {
  for (const MemberId receiver : receivers) taken_[receiver] = 0;
  if (is_to_disk_) *To(kDisk).mutable_snapshot_request() = request;
  if (source != kDisk && !members.workers.contains(source)) {
    End(absl::UnavailableError("no worker that holds the run's state is left"));
    return;
  }
  *To(source).mutable_snapshot_request() = request;
  Acknowledge();
}

v1::WorkResponse& SnapshotTransfer::To(MemberId member) {
  return member == kDisk ? run_.out.Add(TellDisk()).message : members_.ToWorker(member);
}

std::vector<MemberId> SnapshotTransfer::Receivers() const {
  std::vector<MemberId> receivers;
  receivers.reserve(taken_.size());
  for (const auto& [receiver, parts] : taken_) receivers.push_back(receiver);
  return receivers;
}

absl::Status SnapshotTransfer::OnPart(MemberId from, const v1::SnapshotPart& part) {
  if (outcome_ || from != source_ || part.transfer() != id_) return absl::OkStatus();
  if (part.end().code() != 0) {
    End(ToFailure(part.end()));
    return absl::OkStatus();
  }
  if (part.has_header() != (sent_ == 0) || sent_ >= acknowledged_ + kSnapshotWindow ||
      part.data().size() > kSnapshotPartBytes) {
    return absl::OutOfRangeError("it sent a part of a snapshot out of turn");
  }
  if (part.has_end()) {
    End(absl::OkStatus());
    return absl::OkStatus();
  }
  if (sent_++ == 0) {
    const auto& hashes = part.header().untrained_hashes();
    hashes_.assign(hashes.begin(), hashes.end());
  }
  for (const auto& [receiver, parts] : taken_) *To(receiver).mutable_snapshot_part() = part;
  Acknowledge();
  return absl::OkStatus();
}

void SnapshotTransfer::OnTaken(MemberId from, const v1::SnapshotTaken& taken) {
  if (outcome_ || taken.transfer() != id_ || !taken_.contains(from)) return;
  if (taken.cancels()) return OnGone(from);
  taken_[from] = std::min(taken_[from] + 1, sent_);
  Acknowledge();
}

void SnapshotTransfer::OnGone(MemberId member) {
  const bool was_receiver = taken_.erase(member) > 0;
  if (outcome_) return;
  if (member == source_) return End(absl::CancelledError("its source was lost"));
  if (!was_receiver) return;
  if (!taken_.empty()) return Acknowledge();
  v1::SnapshotTaken& cancellation = *To(source_).mutable_snapshot_taken();
  cancellation.set_transfer(id_);
  cancellation.set_cancels(true);
  End(absl::CancelledError("nobody wants it"));
}

// Also notes whom the others are waiting for.
void SnapshotTransfer::Acknowledge() {
  int64_t least = sent_;
  for (const auto& [receiver, parts] : taken_) {
    least = std::min(least, parts);
    if (receiver != kDisk) members_.workers.at(receiver).owes_snapshot = parts < sent_;
  }
  for (; acknowledged_ < least; ++acknowledged_) {
    To(source_).mutable_snapshot_taken()->set_transfer(id_);
  }
  if (source_ == kDisk) return;
  // The source may be one of the receivers.
  const auto own = taken_.find(source_);
  members_.workers.at(source_).owes_snapshot =
      least == sent_ || (own != taken_.end() && own->second < sent_);
}

void SnapshotTransfer::End(const absl::Status& outcome) {
  outcome_ = outcome;
  for (auto& [id, worker] : members_.workers) worker.owes_snapshot = false;
  // Another source may do better, unless there is none.
  const absl::Status told = outcome.ok() || absl::IsUnavailable(outcome)
                                ? outcome
                                : absl::CancelledError(absl::StrCat(
                                      "a worker's snapshot broke off: ", outcome.message()));
  for (const auto& [receiver, parts] : taken_) {
    v1::SnapshotPart& last = *To(receiver).mutable_snapshot_part();
    last.set_transfer(id_);
    *last.mutable_end() = ToOutcome(told);
    *last.mutable_state() = state_;
  }
}

}  // namespace gradsum
