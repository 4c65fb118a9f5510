#pragma once

#include <absl/types/span.h>

#include "common/layout/extent.h"

namespace gradsum {

// The side of a worker's devices that faces the shards. Only the first device has it. Methods throw
// as LibTorch does, and several threads may call them at once for different chunks.
class GroupPort {
 public:
  virtual ~GroupPort() = default;

  // A chunk of the gradient, summed over the devices. Call it once per attempt and chunk, after
  // every device has contributed the chunk's bucket.
  virtual absl::Span<const float> Sum(int bucket, Extent chunk) = 0;

  // Where pulled weights wait until they are loaded: backward may still be reading the old ones.
  virtual float* staging() = 0;
  virtual void Staged(Extent /*chunk*/) {}

  // Releases whatever waits for another device, for good.
  virtual void Abort() {}
};

}  // namespace gradsum
