#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include <absl/status/statusor.h>

#include "common/step/exchange_table.h"
#include "gradsum/v1/device.pb.h"

namespace gradsum {

// Joins what a worker's devices say in one attempt into what the worker says as one member. Sums
// are taken in the devices' order.
class Round {
 public:
  // How long the devices had to wait for their weights, and all that the attempt puts on the
  // network.
  struct Traffic {
    double seconds;
    int64_t bytes;
  };

  // The first `busy` devices have samples.
  Round(uint64_t attempt, int devices, int busy, Traffic traffic = {})
      : attempt_(attempt), devices_(devices), busy_(busy), traffic_(traffic), exchanges_(busy) {}

  uint64_t attempt() const { return attempt_; }
  int busy() const { return busy_; }

  ExchangeTable& exchanges() { return exchanges_; }

  // Returns the worker's own once the last device has spoken.
  std::optional<v1::BucketReady> Add(const v1::BucketReady& bucket);

  void Add(int rank, v1::RowGradients rows) { row_gradients_[rank] = std::move(rows); }
  v1::RowGradients TakeRowGradients();

  void Add(int rank, const v1::Report& report) { reports_[rank] = report; }
  bool Finished() const { return std::ssize(reports_) == devices_; }
  absl::StatusOr<v1::Report> TotalReport() const;

 private:
  struct OpenBucket {
    v1::BucketReady joined;
    int devices = 0;
  };

  uint64_t attempt_;
  int devices_;
  int busy_;
  Traffic traffic_;
  ExchangeTable exchanges_;
  std::map<int, OpenBucket> buckets_;
  std::map<int, v1::RowGradients> row_gradients_;
  std::map<int, v1::Report> reports_;
};

}  // namespace gradsum
