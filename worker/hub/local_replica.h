#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/layout/layout.h"
#include "gradsum/v1/device.pb.h"
#include "gradsum/v1/job.pb.h"
#include "worker/devices/group_port.h"

namespace gradsum {

// In local mode, a worker's own weights and optimizer state, in host memory. To its devices it is
// the shards, and to the shards it is the devices. Methods throw as LibTorch does.
class LocalReplica {
 public:
  virtual ~LocalReplica() = default;

  // The side that faces the shards.
  virtual std::shared_ptr<GroupPort> port() = 0;

  // Starts again from the weights in the port.
  virtual void Reset() = 0;
  // The same, and takes back the last round's steps of the optimizer unless that round counted.
  virtual void BeginRound(uint64_t attempt, uint64_t last_counted) = 0;
  // Stages its weights for the devices to load.
  virtual void Publish() = 0;

  // Each takes a bucket that every device has contributed: starting weights for the port, or a
  // gradient.
  virtual void PassOn(const v1::BucketReady& bucket) = 0;
  virtual void Take(const v1::BucketReady& bucket) = 0;
  // Both are for the gradient whose buckets were taken last.
  virtual double GradientNorm() = 0;
  virtual void Step(double scale, double lr_factor) = 0;

  // Makes `part` times the way back to the round's start the port's gradient.
  virtual std::vector<v1::BucketReady> EndRound(double part) = 0;
};

std::unique_ptr<LocalReplica> MakeLocalReplica(const v1::Job& job, const v1::Schema& schema,
                                               const Layout& layout, std::vector<Extent> buckets,
                                               std::shared_ptr<GroupPort> devices);

}  // namespace gradsum
