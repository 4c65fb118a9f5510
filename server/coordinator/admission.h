#pragma once

#include "server/coordinator/checkpointer.h"
#include "server/coordinator/consistency_policy.h"

namespace gradsum {

// Settles the run's model from what the first workers have loaded, and refuses workers that differ.
class Admission {
 public:
  Admission(RunState& run, Membership& members, Checkpointer& checkpointer,
            const ConsistencyPolicy& policy)
      : run_(run), members_(members), checkpointer_(checkpointer), policy_(policy) {}

  void OnLoaded(MemberId id, const v1::Description& description);

  // Sets RunState::model if enough workers agree on one. A new run waits for min_workers, so that
  // the first worker to load can't have the rest refused.
  void ChooseModel();

 private:
  absl::Status Adopt(v1::Description description);

  RunState& run_;
  Membership& members_;
  Checkpointer& checkpointer_;
  const ConsistencyPolicy& policy_;
  // Why a worker in the job's own folder was refused before the model was settled.
  absl::Status refusal_;
};

}  // namespace gradsum
