#pragma once

#include <memory>

#include "common/rpc/row_link.h"
#include "common/rpc/shard_link.h"

namespace gradsum {

class Shard;

// A link to a shard in this process: plain calls, with values on the shard's device. With
// `pull_to_host`, pulled weights go to host memory instead.
std::unique_ptr<ShardLink> MakeLocalShardLink(std::shared_ptr<Shard> shard, bool pull_to_host);

// The same for its rows, which are always in host memory.
std::unique_ptr<RowLink> MakeLocalRowLink(std::shared_ptr<Shard> shard);

}  // namespace gradsum
