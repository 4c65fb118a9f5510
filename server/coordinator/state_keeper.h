#pragma once

#include <memory>
#include <vector>

#include "server/coordinator/consistency_policy.h"

namespace gradsum {

class Checkpointer;

// Keeps the run's committed state where the optimizer runs: on the shards and the coordinator, or
// on every worker. The defaults are for the first, where no worker matters.
class StateKeeper {
 public:
  virtual ~StateKeeper() = default;

  // Puts the first state in place. Returns true once it is. `enough` says that the workers which
  // are `ready` would do to begin with.
  virtual bool Establish(const std::vector<MemberId>& ready, bool enough) = 0;
  // As in TrainingBegins.
  virtual std::vector<std::string> RecoveredRecords() { return {}; }

  // Both are called once the run's position has moved, and see to it that the records are logged.
  // Without `commits`, the steps were skipped.
  virtual void CommitSteps(const Attempt& attempt, const v1::Report& total,
                           std::vector<Record> records, bool commits) = 0;
  virtual void CommitEvaluation(Record record, const v1::Report& scored) = 0;

  // Call it while no attempt is current. Returns false while nothing else may begin.
  virtual bool Settle() { return true; }
  virtual bool CanWork(const WorkerInfo& /*worker*/) const { return true; }
  // Whether a worker that wants to leave must stay for now.
  virtual bool Needs(MemberId /*worker*/) const { return false; }

  // Nothing is left of the steps since the last checkpoint.
  virtual bool IsLost() const { return false; }
  // Returns false if a save has to wait for what this has begun, or for something else.
  virtual bool PrepareSave() { return true; }
  // Each adds what the shards don't hold, or sends it on its way.
  virtual void BeginCheckpoint(WriteCheckpoint& write) = 0;
  virtual void BeginFinalSave(SaveModel& save) = 0;
  virtual void SendModel() {}
  virtual void OnCheckpointEnded(const absl::Status& /*status*/) {}

  // `from` is a worker or kDisk. Returns false for a message that is not about the state.
  virtual bool OnMessage(MemberId /*from*/, const v1::WorkRequest& /*message*/) { return false; }
  virtual void OnWorkerFailed(MemberId /*worker*/) {}
  virtual void OnWorkerRemoved(MemberId /*worker*/) {}
};

std::unique_ptr<StateKeeper> MakeShardKeeper(const Scheduling& parts);
std::unique_ptr<StateKeeper> MakeWorkerKeeper(const Scheduling& parts, Checkpointer& checkpointer);

// Begins to give the shards their first version, from the checkpoint or else from a ready worker,
// unless that has to wait. Returns true if they have it.
bool FillShards(const Scheduling& parts, const std::vector<MemberId>& ready);

}  // namespace gradsum
