#pragma once

#include <vector>

#include "server/coordinator/consistency_policy.h"

namespace gradsum {

// Tells the user what is about to be trained and at what price, and the host that training begins.
void AnnounceTraining(const Scheduling& parts, const ConsistencyPolicy& policy,
                      const std::vector<MemberId>& workers, const v1::Position& position,
                      std::vector<std::string> records);

// Says, once, what whole-batch BatchNorm cost in the step that `total` reports.
void ExplainBatchNormCost(const v1::Report& total, Outbox& out);

}  // namespace gradsum
