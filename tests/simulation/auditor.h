#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

#include "tests/simulation/disk.h"
#include "tests/simulation/worker.h"

namespace gradsum::simulation {

// Watches one incarnation for the promises about a state that workers hold, which the final result
// doesn't show: a step that is lost and redone ends in the same weights.
class Auditor {
 public:
  Auditor(const Problem& problem, Schedule& schedule, Disk& disk)
      : problem_(problem), schedule_(schedule), disk_(disk) {}

  // For a worker that is there as the incarnation starts.
  void OnSurvivor(MemberId id, const Worker& worker);
  void OnHeard(MemberId id, const Worker& worker, const v1::WorkRequest& message);
  void OnTold(MemberId id, const Worker& worker, const v1::WorkResponse& message);
  // Call it before the disk is rewound.
  void OnBegins(const TrainingBegins& begins);
  void OnFinalSave() const;
  void OnTermination(const Termination& termination, bool disk_has_been_full) const;

  void OnWorkerLost(MemberId id);
  void OnShardLost() { has_had_loss_ = true; }
  void OnStopSignal() { was_signalled_ = true; }

  bool HasFailed(MemberId id) const { return failed_.contains(id); }
  // Time must stand still for it, or the coordinator would be right to give up on its state.
  bool awaits_heir() const { return !silent_heirs_.empty(); }

 private:
  const Problem& problem_;
  Schedule& schedule_;
  Disk& disk_;

  // The workers that have brought along every logged step, and those yet to say so.
  std::set<MemberId> heirs_;
  std::set<MemberId> silent_heirs_;
  std::set<MemberId> failed_;
  // The workers that were sent the latest commit, and those that haven't answered it.
  int64_t commit_ = 0;
  std::map<MemberId, const Worker*> holders_;
  std::set<MemberId> updating_;
  // The workers in the transfer under way.
  MemberId source_ = kDisk;
  std::set<MemberId> copying_;
  bool has_begun_ = false;
  // Something has happened that may rightly cost steps.
  bool has_had_loss_ = false;
  bool update_has_failed_ = false;
  bool was_signalled_ = false;
};

}  // namespace gradsum::simulation
