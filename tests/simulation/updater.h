#pragma once

#include <functional>
#include <vector>

#include "gradsum/v1/device.pb.h"
#include "tests/simulation/replica.h"
#include "tests/simulation/schedule.h"

namespace gradsum::simulation {

// Stands in for a device's optimizer and the task's hooks, and makes and loads snapshots.
class Updater {
 public:
  using Send = std::function<void(v1::DeviceEvent)>;

  Updater(const Problem& problem, Schedule& schedule, Replica& replica, const Send& send);

  void Commit(const v1::Commit& commit, const Weights& sum);
  void Save(const v1::SnapshotRequest& request) const;
  void Load(const v1::SnapshotPart& part);

  // Returns true, having told the agent, if the task has this `flaw` now or its host has one.
  bool Fails(Problem::Flaw flaw);
  bool has_failed() const { return has_failed_; }
  // The incarnation whose commit it made last.
  uint64_t incarnation() const { return incarnation_; }

 private:
  void Step(const v1::Commit& commit, const Weights& sum, v1::Committed& answer);

  const Problem& problem_;
  Schedule& schedule_;
  Replica& replica_;
  const Send& send_;
  // What an update adds to the last bits on this kind of device.
  const int kind_ = problem_.has_unlike_devices ? schedule_.Below(2) : 0;
  bool has_failed_ = false;
  uint64_t incarnation_ = 0;
  std::vector<v1::SnapshotPart> arriving_;
};

}  // namespace gradsum::simulation
