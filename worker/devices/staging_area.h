#pragma once

#include <memory>

#include "common/base/bytes.h"
#include "common/base/shared_memory.h"
#include "common/codec/format.h"
#include "common/layout/extent.h"

namespace gradsum {

// The side of a worker's devices that faces the shards. Only the first device has it. Methods throw
// as LibTorch does, and several threads may call them at once for different chunks.
class StagingArea {
 public:
  virtual ~StagingArea() = default;

  // The memory that Outgoing and Incoming point into.
  virtual std::shared_ptr<SharedMemory> memory() const = 0;

  // A chunk of the gradient, summed over the devices. Call it once per attempt and chunk, after
  // every device has contributed the chunk's bucket.
  virtual Bytes Outgoing(int bucket, Extent chunk, Format format) = 0;

  // Where pulled weights wait until they are loaded: backward may still be reading the old ones.
  virtual MutableBytes Incoming(Extent chunk, Format format) = 0;
  virtual void Arrived(Extent chunk, Format format) = 0;

  // Says that the version which has arrived is committed, before the devices load it. With
  // `as_update`, the version results from the last gradient to go out, and came as a FORM_UPDATE.
  // Where the shards only sum, the sum takes the place of the weights in all of these.
  virtual void Adopt(bool as_update) = 0;

  // Releases whatever waits for another device, for good.
  virtual void Abort() {}
};

}  // namespace gradsum
