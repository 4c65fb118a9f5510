#pragma once

#include <cstdint>
#include <memory>
#include <variant>

#include <absl/status/statusor.h>

#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/device.pb.h"
#include "gradsum/v1/shard.pb.h"

// What a WorkerAgent acts through. worker/host has the real implementations, and the simulation has
// its own. Results come back as events. Methods that touch tensors throw as LibTorch does.

namespace gradsum {

struct FetchRows {
  int rank = 0;
  uint64_t version = 0;
  v1::Rows wanted;
};
struct UploadRows {
  int rank = 0;
  uint64_t attempt = 0;
  v1::RowBlock block;
};
// Brings the devices' copies of tables up to `version`.
struct CatchUpRows {
  uint64_t version = 0;
};
struct PushRows {
  v1::PushHeader header;
  v1::RowGradients gradients;
};
using RowRequest = std::variant<FetchRows, UploadRows, CatchUpRows, PushRows>;

// Moves gradients from the devices to the shards, and weights back. It is ready once it has given
// ShardsConnected, and gives no event after it is destroyed.
class ShardClient {
 public:
  virtual ~ShardClient() = default;

  // Queues a bucket that every device has contributed.
  virtual void Push(v1::PushHeader header, const v1::BucketReady& bucket) = 0;
  // Forgets what is still queued, and returns once the devices may overwrite their gradients.
  virtual void AbandonPushes() = 0;

  // Stages `version`, after any pull that is under way, and then gives a PullEnded.
  virtual void Pull(uint64_t version, v1::PullRequest::Form form) = 0;
  // As in StagingArea. With several GPUs, these two send each device an order.
  virtual void Stage(int first, int end, v1::PullRequest::Form form, bool is_idle) = 0;
  virtual void Adopt(bool as_update) = 0;
  // What one pull in that form puts on the network. A push is as large as an update.
  virtual int64_t NetworkBytes(v1::PullRequest::Form form) const = 0;

  // Requests are served in order, and each ends with a RowsEnded.
  virtual void Request(RowRequest request) = 0;
};

class WorkerIo {
 public:
  virtual ~WorkerIo() = default;

  // A failure to send shows up as an event.
  virtual void ToCoordinator(v1::WorkRequest request) = 0;
  virtual void ToDevice(int rank, const v1::DeviceOrder& order) = 0;
  // Lets the devices make exchanges, or releases those that wait in one and refuses any more.
  virtual void AllowExchanges(bool allowed) = 0;
  virtual absl::StatusOr<std::unique_ptr<ShardClient>> Connect(const v1::Job& job,
                                                               const v1::WorkerSetup& setup) = 0;

  // In nanoseconds on the host's steady clock.
  virtual int64_t Now() = 0;
  // Notes a span that ends now for the trace, and returns its seconds.
  virtual double EndSpan(const char* name, int64_t begin) = 0;
};

}  // namespace gradsum
