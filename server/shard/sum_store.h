#pragma once

#include <memory>

#include "server/shard/chunk_store.h"

namespace gradsum {

// Sums each chunk's gradients and gives the sum back, for an optimizer that runs on the devices.
// It keeps nothing from step to step but what a lossy wire format has yet to deliver.
std::unique_ptr<ChunkStore> MakeSumStore(const v1::ShardSetup& setup, const Layout& layout,
                                         VersionLedger& ledger, Store::Observer& observer);

}  // namespace gradsum
