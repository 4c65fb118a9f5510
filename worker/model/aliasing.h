#pragma once

#include <vector>

#include "worker/task/workload.h"

namespace gradsum {

// Throws if a trained parameter shares elements with another tensor of the model. The shards would
// update the two apart. One tensor under several names is fine, and so are disjoint views.
void CheckNoOverlap(const std::vector<Workload::Entry>& state);

}  // namespace gradsum
