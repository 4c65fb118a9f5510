#pragma once

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// Whether each worker takes steps by itself, with its own copy of the job's optimizer.
inline bool HasLocalSteps(const v1::Job& job) { return job.consistency().steps() > 0; }

// Whether the job's settings leave room for hooks, which run only on the devices.
inline bool AllowsUpdateOnDevices(const v1::Job& job) {
  return job.update() != v1::UPDATE_SHARDS &&
         job.consistency().mode() <= v1::Consistency::MODE_SYNC;
}

// The optimizer that the shards run. In local mode this is the outer optimizer.
inline v1::Optimizer ShardOptimizer(const v1::Job& job) {
  if (!HasLocalSteps(job)) return job.optimizer();
  v1::Optimizer outer;
  outer.set_algorithm(v1::ALGORITHM_SGD);
  outer.mutable_defaults()->set_lr(job.consistency().outer_lr());
  outer.mutable_defaults()->set_momentum(job.consistency().outer_momentum());
  outer.mutable_defaults()->set_nesterov(job.consistency().outer_momentum() > 0);
  return outer;
}

}  // namespace gradsum
