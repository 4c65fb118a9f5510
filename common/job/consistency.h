#pragma once

#include "gradsum/v1/job.pb.h"

namespace gradsum {

inline bool IsAsync(const v1::Job& job) {
  return job.consistency().mode() == v1::Consistency::MODE_ASYNC;
}

inline bool IsLocal(const v1::Job& job) {
  return job.consistency().mode() == v1::Consistency::MODE_LOCAL;
}

inline bool IsSync(const v1::Job& job) { return !IsAsync(job) && !IsLocal(job); }

// What the shards run. In local mode that is the outer optimizer, and workers run the job's.
inline v1::Optimizer ShardOptimizer(const v1::Job& job) {
  if (!IsLocal(job)) return job.optimizer();
  v1::Optimizer outer;
  outer.set_algorithm(v1::ALGORITHM_SGD);
  outer.mutable_defaults()->set_lr(job.consistency().outer_lr());
  outer.mutable_defaults()->set_momentum(job.consistency().outer_momentum());
  outer.mutable_defaults()->set_nesterov(job.consistency().outer_momentum() > 0);
  return outer;
}

}  // namespace gradsum
