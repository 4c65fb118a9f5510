#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/task/step_result.h"

// Checks, copies and joins what calls of a step give for a whole-batch loss. All throw.

namespace gradsum {

// Checks that each value has a row or an entry for each sample, and can be sent to other devices.
void CheckGathered(const Gathered& call);

// Checks the size of a batch's values, or of those that are known so far.
void CheckGatherSize(const std::vector<Gathered>& calls);
[[noreturn]] void RefuseLargeGather();

// A copy that keeps none of the call's graph or activations alive. Its tensors are leaves that
// require a gradient where the call's do.
Gathered AsLeaves(const Gathered& call);

// The values of consecutive calls, as one call on all their samples would have given them.
Gathered JoinGathered(const std::vector<Gathered>& calls);

// Calls as they travel between devices.
struct PackedCalls {
  // A v1::GatheredCalls.
  std::string header;
  // On the device, so that a GPU is waited for once or not at all.
  at::Tensor bytes;
};

PackedCalls Pack(const std::vector<Gathered>& calls, c10::Device device);
// The tensors are leaves, as from AsLeaves.
std::vector<Gathered> Unpack(const PackedCalls& packed);

}  // namespace gradsum
