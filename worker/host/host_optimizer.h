#pragma once

#include <memory>
#include <vector>

#include "common/layout/layout.h"
#include "worker/agent/worker_io.h"
#include "worker/devices/staging_area.h"

namespace gradsum {

// A LocalOptimizer in host memory. It takes over `staging`, which faces the devices, and puts in
// its place a staging area that faces the shards.
std::unique_ptr<LocalOptimizer> MakeHostOptimizer(const v1::Job& job, const v1::Schema& schema,
                                                  const Layout& layout, std::vector<Extent> buckets,
                                                  std::shared_ptr<StagingArea>& staging);

}  // namespace gradsum
