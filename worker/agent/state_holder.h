#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "worker/agent/worker_io.h"

namespace gradsum {

// Where the optimizer runs on the devices: knows which of the run's states they hold, moves them on
// to the next, and carries snapshots out and in. It outlasts an incarnation, as that state does.
class StateHolder {
 public:
  // It keeps the description's hashes in step with the devices.
  StateHolder(WorkerIo& io, int devices, v1::Description& description)
      : io_(io), devices_(devices), description_(description) {}

  // Nothing while the devices have no state of the run.
  const std::optional<v1::HeldState>& held() const { return held_; }
  bool devices_are_busy() const { return commit_ || is_copying_; }

  void Commit(v1::Commit commit);
  // Takes an order about a snapshot.
  void Obey(v1::WorkResponse order);
  // Returns false for an event that is not its own.
  bool OnDevice(int rank, v1::DeviceEvent& event);

  // Call it when an incarnation has ended.
  void ForgetTransfers();

 private:
  void FinishCommit(const v1::Commit& commit);
  void Hold(v1::HeldState state);
  void SendParts();
  void Receive(v1::SnapshotPart part);
  void ToAllDevices(const v1::DeviceOrder& order);

  WorkerIo& io_;
  const int devices_;
  v1::Description& description_;
  std::optional<v1::HeldState> held_;

  // The commit under way, and the devices' answers.
  std::optional<v1::Commit> commit_;
  std::map<int, v1::Committed> answers_;

  // The first device copies a snapshot out at once, so that training goes on while it is sent.
  bool is_copying_ = false;
  uint64_t transfer_ = 0;
  std::deque<v1::SnapshotPart> outgoing_;
  int parts_on_their_way_ = 0;

  // The devices get a snapshot only once it is whole, so a lost source leaves them as they were.
  std::deque<v1::SnapshotPart> incoming_;
};

}  // namespace gradsum
