#pragma once

#include <memory>

#include "common/layout/layout.h"
#include "common/rpc/network.h"
#include "common/rpc/shard_link.h"

namespace gradsum {

// How many connections to each of `shards` shards are worth having in each direction. One
// connection is read by one core at a time, which a fast link outruns.
int ConnectionsPerShard(int shards, int cpus);

// A link to shard number `shard`. Pushes and pulls have `connections` connections each, so that
// neither waits behind the other. `owner` keeps the pushed memory alive.
std::unique_ptr<ShardLink> MakeGrpcShardLink(const ShardContact& contact, const Layout& layout,
                                             int shard, std::shared_ptr<const void> owner,
                                             int connections = 1);

}  // namespace gradsum
