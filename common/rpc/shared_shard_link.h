#pragma once

#include <memory>

#include "common/base/shared_memory.h"
#include "common/layout/layout.h"
#include "common/rpc/network.h"
#include "common/rpc/shard_link.h"

namespace gradsum {

// A link on which a shard of this host reads gradients from `memory` and writes weights to it.
// All that is pushed must lie there, and so must a sink's places, as one flat array. If Connect
// finds that the shard is elsewhere, every call goes to `remote`.
std::unique_ptr<ShardLink> MakeSharedShardLink(const ShardContact& contact, const Layout& layout,
                                               int shard, std::shared_ptr<SharedMemory> memory,
                                               std::unique_ptr<ShardLink> remote);

}  // namespace gradsum
