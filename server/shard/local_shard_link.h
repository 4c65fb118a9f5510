#pragma once

#include <memory>

#include "common/rpc/row_link.h"
#include "common/rpc/shard_link.h"

namespace gradsum {

class Shard;

// A link to a shard in this process: plain calls.
std::unique_ptr<ShardLink> MakeLocalShardLink(std::shared_ptr<Shard> shard);

// The same for its rows.
std::unique_ptr<RowLink> MakeLocalRowLink(std::shared_ptr<Shard> shard);

}  // namespace gradsum
