#pragma once

#include <functional>
#include <memory>

#include <absl/status/statusor.h>

#include "common/base/blocking_queue.h"
#include "common/protocol/snapshot.h"
#include "gradsum/v1/coordinator.pb.h"

namespace gradsum {

// The run folder's end of the transfers of snapshots, as blocking calls for the thread that reads
// and writes it. Each call serves the next transfer that the coordinator has begun with the disk.
class DiskPort {
 public:
  using Open = std::function<absl::StatusOr<std::unique_ptr<SnapshotSource>>(
      absl::Span<const uint64_t> known_hashes)>;

  explicit DiskPort(std::function<void(const v1::WorkRequest&)> to_coordinator)
      : to_coordinator_(std::move(to_coordinator)) {}

  // Any thread may call these two. After Close, the others fail with kUnavailable.
  void Deliver(v1::WorkResponse message) { inbox_.Push(std::move(message)); }
  void Close() { inbox_.Close(); }

  // Gives `use` the snapshot as it arrives. kCancelled means that its source has failed.
  absl::Status Receive(const std::function<absl::Status(SnapshotSource&)>& use);

  // An error in reading it goes to the coordinator.
  void Send(const Open& open);

 private:
  class Arriving;

  // The next message of that transfer, or with 0 the request that begins one.
  absl::StatusOr<v1::WorkResponse> Await(uint64_t transfer);

  const std::function<void(const v1::WorkRequest&)> to_coordinator_;
  BlockingQueue<v1::WorkResponse> inbox_;
};

}  // namespace gradsum
