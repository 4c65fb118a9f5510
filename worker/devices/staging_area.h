#pragma once

#include <memory>

#include "common/base/bytes.h"
#include "common/base/shared_memory.h"
#include "common/codec/format.h"
#include "common/layout/extent.h"

namespace gradsum {

// The side of a worker's devices that faces the shards. The agent has the first device's. Methods
// throw as LibTorch does, and several threads may call them at once for different chunks.
class StagingArea {
 public:
  // Who must call Stage and Adopt.
  enum class Stager : uint8_t {
    // The devices read the host's memory, so there is nothing to stage. The agent adopts.
    kNobody,
    kAgent,
    // Each device, in the same order, and between attempts.
    kEveryDevice
  };

  virtual ~StagingArea() = default;

  // The memory that Outgoing and Incoming point into.
  virtual std::shared_ptr<SharedMemory> memory() const = 0;

  // A chunk of the gradient, summed over the devices. Call it once per attempt and chunk, after
  // every device has contributed the chunk's bucket.
  virtual Bytes Outgoing(int bucket, Extent chunk, Format format) = 0;

  // Waits until the copies that have been started from the last pull are done. The protocol sees to
  // it that no chunk of the next one arrives before all have been started.
  virtual void AwaitRoom() {}
  // Where pulled weights wait until they are loaded: backward may still be reading the old ones.
  virtual MutableBytes Incoming(Extent chunk, Format format) = 0;
  virtual void Arrived(Extent /*chunk*/) {}

  virtual Stager stager() const { return Stager::kNobody; }
  // Starts the buckets [first, end), which have arrived, on their way to the devices. Unless the
  // device `is_idle`, they must result from the gradient of the attempt that it is working on.
  virtual void Stage(int /*first*/, int /*end*/, Format /*format*/, bool /*is_idle*/) {}

  // Says that the version which has arrived is committed, before the devices load it. With
  // `as_update`, the version results from the last gradient to go out, and came as a FORM_UPDATE.
  // Where the shards only sum, the sum takes the place of the weights in all of these.
  virtual void Adopt(bool as_update) = 0;

  // Releases whatever waits for another device, for good.
  virtual void Abort() {}
};

}  // namespace gradsum
