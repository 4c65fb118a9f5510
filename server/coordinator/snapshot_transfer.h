#pragma once

#include <map>
#include <optional>
#include <vector>

#include "server/coordinator/membership.h"

namespace gradsum {

// Passes one snapshot from its source to its receivers, each of which is a worker or kDisk. The
// source may be only kSnapshotWindow parts ahead of the slowest, so no more is ever held here.
class SnapshotTransfer {
 public:
  // Sends the request. Workers that get the snapshot are told that they then hold `state`.
  SnapshotTransfer(RunState& run, Membership& members, const v1::SnapshotRequest& request,
                   MemberId source, const std::vector<MemberId>& receivers, v1::HeldState state);

  // Both ignore another transfer's messages. An error means that the source has broken the rules.
  absl::Status OnPart(MemberId from, const v1::SnapshotPart& part);
  void OnTaken(MemberId from, const v1::SnapshotTaken& taken);
  void OnGone(MemberId member);

  MemberId source() const { return source_; }
  std::vector<MemberId> Receivers() const;
  bool is_to_disk() const { return is_to_disk_; }
  // The snapshot's SnapshotHeader.untrained_hashes.
  const std::vector<uint64_t>& hashes() const { return hashes_; }
  // Set once it has ended: the source's own error, or kCancelled if either side is gone.
  const std::optional<absl::Status>& outcome() const { return outcome_; }

 private:
  v1::WorkResponse& To(MemberId member);
  void End(const absl::Status& outcome);
  void Acknowledge();

  RunState& run_;
  Membership& members_;
  const uint64_t id_;
  const MemberId source_;
  const bool is_to_disk_;
  const v1::HeldState state_;
  // How many parts the source has sent and has heard were taken, and each receiver has taken.
  int64_t sent_ = 0;
  int64_t acknowledged_ = 0;
  std::map<MemberId, int64_t> taken_;
  std::vector<uint64_t> hashes_;
  std::optional<absl::Status> outcome_;
};

}  // namespace gradsum
