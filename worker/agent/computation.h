#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <utility>

#include "common/protocol/exchange_table.h"
#include "worker/agent/worker_io.h"

namespace gradsum {

// One order to a worker's devices, until each has answered it. Joins what they say into what the
// worker says as one member, adding in the devices' order.
class Computation {
 public:
  struct Options {
    // The attempt's number, as the coordinator knows it.
    uint64_t attempt = 0;
    int devices = 1;
    // How many of the first devices have samples.
    int busy = 0;
    // Other workers have samples too, so counts go through the coordinator.
    bool shared = false;
    // Gets each bucket once every device has contributed it.
    std::function<void(const v1::BucketReady&)> on_bucket;
  };

  Computation(WorkerIo& io, Options options);

  absl::Status OnDevice(int rank, v1::DeviceEvent event);
  void OnCounts(v1::Counts sum);
  // A dropped computation still runs until every device has answered, so that all of them make the
  // same collective calls.
  void Drop();

  bool dropped() const { return dropped_; }
  bool finished() const { return std::ssize(reports_) == options_.devices; }
  absl::StatusOr<v1::Report> TotalReport() const;
  v1::RowGradients TakeRowGradients();

 private:
  struct OpenBucket {
    v1::BucketReady joined;
    int devices = 0;
  };

  absl::Status OnWait(int rank, v1::Wait wait);
  void OnBucket(const v1::BucketReady& bucket);
  void ToBusyDevices(const v1::DeviceOrder& order);

  WorkerIo& io_;
  const Options options_;
  bool dropped_ = false;
  ExchangeTable exchanges_;
  // The coordinator has heard of such a wait, and not yet of its end.
  bool waits_for_workers_ = false;
  std::map<int, OpenBucket> buckets_;
  std::map<int, v1::RowGradients> row_gradients_;
  std::map<int, v1::Report> reports_;
};

}  // namespace gradsum
