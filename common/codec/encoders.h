#pragma once

#include <cstdint>
#include <memory>

#include <ATen/core/Tensor.h>

#include "common/codec/format.h"
#include "common/codec/staging_arrays.h"
#include "common/layout/extent.h"

// The two ends of a wire format, each with the state that the format needs. The base classes are
// fp32's, which has nothing to do. Calls for different chunks may run at the same time, and throw
// as LibTorch does.

namespace gradsum {

// A worker's end. It converts between the floats and the encoded bytes of some StagingArrays.
class WorkerEncoder {
 public:
  virtual ~WorkerEncoder() = default;

  virtual void EncodeGradient(Extent /*extent*/) {}
  // As StagingArea's methods of the same names.
  virtual void Arrived(Extent /*extent*/) {}
  virtual void Adopt(bool /*as_update*/) {}
  // Takes the place of those two where a sum comes back, and leaves it in the staged floats.
  // `pushed` says whether this worker's last gradient is part of the sum.
  virtual void AdoptSum(bool /*pushed*/) {}
};

// A shard's end. It has two slots, as the shard has two versions. `index` counts the shard's
// chunks.
class ShardEncoder {
 public:
  virtual ~ShardEncoder() = default;

  // Takes a chunk of weights. With `is_update`, the weights are one step on from the other slot's.
  virtual void Encode(int /*slot*/, int64_t /*index*/, const at::Tensor& /*weights*/,
                      bool /*is_update*/) {}
  // The bytes to send a worker. With `as_update`, the worker holds the other slot's weights.
  virtual at::Tensor Encoded(int /*slot*/, int64_t /*index*/, const at::Tensor& weights,
                             bool /*as_update*/) const {
    return weights;
  }
};

// `arrays` must outlive the encoder.
std::unique_ptr<WorkerEncoder> MakeWorkerEncoder(const StagingArrays& arrays);
std::unique_ptr<ShardEncoder> MakeShardEncoder(Format wire, int64_t chunks, int64_t chunk_size);

}  // namespace gradsum
