#pragma once

#include <cstdint>
#include <memory>

#include "common/layout/layout.h"
#include "common/rpc/network.h"
#include "common/rpc/shard_link.h"

namespace gradsum {

// The most bytes that all workers together may have on the way to one shard.
inline constexpr int64_t kShardBufferBytes = 32 << 20;

// How many chunks one of `shares` workers may send before the shard has taken them. At least 1.
int64_t PushWindow(int64_t chunk_bytes, int shares);

// A link to shard number `shard`. Pushes and pulls have a connection
// each, so that neither waits behind the other. `owner` keeps the pushed memory alive.
std::unique_ptr<ShardLink> MakeGrpcShardLink(const ShardContact& contact, const Layout& layout,
                                             int shard, std::shared_ptr<const void> owner);

}  // namespace gradsum
