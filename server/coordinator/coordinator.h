#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/coordinator/admission.h"
#include "server/coordinator/checkpointer.h"
#include "server/coordinator/consistency_policy.h"
#include "server/coordinator/evaluator.h"
#include "server/coordinator/state_keeper.h"
#include "server/coordinator/watchdog.h"

namespace gradsum {

// Commits or aborts steps. Events go in and commands come out: it has no socket, clock, thread or
// tensor. Advance shows a step from top to bottom. Not thread-safe.
//
// One Coordinator is one incarnation of the job. It outlives any worker, but not a shard.
class Coordinator {
 public:
  Coordinator(v1::Job job, CoordinatorOptions options, std::unique_ptr<ConsistencyPolicy> policy,
              std::optional<StoredCheckpoint> resume = std::nullopt);
  // Its parts refer to each other.
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  Commands OnWorker(MemberId id, const v1::WorkRequest& request);
  Commands OnShard(MemberId id, const v1::ServeRequest& request);
  Commands OnDisconnect(MemberId id);
  // `now` is the time since this was made. Call it every so often.
  Commands OnTick(absl::Duration now);
  // The disk's part in the transfer of a snapshot.
  Commands OnDisk(const v1::WorkRequest& request);
  // Has a snapshot of the final model sent to the disk.
  Commands RequestModel();
  Commands OnCheckpointEnded(const absl::Status& status);

  // Saves what has been committed in a checkpoint, and then ends.
  Commands StopEarly(Termination termination);
  // Ends at once, unless it has ended already.
  Commands End(Termination termination);

  // Empty for a member that is not in the job.
  std::string NameOf(MemberId id) const;
  v1::JobStatus Status() const { return watchdog_.Status(); }

 private:
  // Ends the handling of an event.
  Commands Flush();
  // Does whatever can be done next. Returns true if it should be called again.
  bool Advance();
  // Gets the members together and the first state in place. Returns true once training begins.
  bool Gather();
  absl::Status FinishStep(const Attempt& attempt);
  void SaveFinalModel();
  void Terminate(Termination termination);

  void OnRedo(MemberId id, const v1::Redo& redo);
  void OnEpochSize(const v1::EpochFacts& facts);
  void RestartToUnfreeze(MemberId id, const v1::Redo& redo);
  void RestartOnDevices(const std::string& changed_parameter);
  void Restart(const std::string& reason);
  void OnCheckProgress(MemberId id, const v1::CheckProgress& progress);

  RunState run_;
  const std::unique_ptr<ConsistencyPolicy> policy_;
  Membership members_;
  Dispatcher dispatcher_;
  SharePlanner planner_{run_, members_};
  const Scheduling parts_{run_, members_, dispatcher_, planner_};
  Checkpointer checkpointer_{run_, members_};
  Admission admission_{run_, members_, checkpointer_, *policy_};
  // Null until the model is known, which decides where the optimizer runs.
  std::unique_ptr<StateKeeper> keeper_;
  Evaluator evaluator_{parts_, checkpointer_};
  Watchdog watchdog_{parts_, checkpointer_};
};

}  // namespace gradsum
