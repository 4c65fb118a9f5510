#pragma once

#include <memory>

#include "server/coordinator/consistency_policy.h"

namespace gradsum {

std::unique_ptr<ConsistencyPolicy> MakeSyncPolicy();
std::unique_ptr<ConsistencyPolicy> MakeAsyncPolicy();
std::unique_ptr<ConsistencyPolicy> MakeLocalPolicy();

inline std::unique_ptr<ConsistencyPolicy> ChooseConsistencyPolicy(const v1::Job& job) {
  if (job.consistency().mode() == v1::Consistency::MODE_ASYNC) return MakeAsyncPolicy();
  if (job.consistency().mode() == v1::Consistency::MODE_LOCAL) return MakeLocalPolicy();
  return MakeSyncPolicy();
}

}  // namespace gradsum
