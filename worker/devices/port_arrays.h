#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/base/shared_memory.h"
#include "common/codec/codec.h"
#include "common/layout/extent.h"

namespace gradsum {

// The flat arrays behind a GroupPort, in one block of memory: the staged weights, some devices'
// gradients and, with a lossy wire, the encoded bytes of each direction. Throws.
class PortArrays {
 public:
  struct Shape {
    int64_t size = 0;
    Format wire = Format::kFloat32;
    int gradients = 1;
  };

  PortArrays(const Shape& shape, c10::Device device);
  // In host memory that other processes can map. `file` is from NewMemoryFile.
  PortArrays(const Shape& shape, UniqueFd file);

  const Shape& shape() const { return shape_; }
  // Null unless it was made from a file.
  const std::shared_ptr<SharedMemory>& memory() const { return memory_; }

  const at::Tensor& weights() const { return floats_[0]; }
  const at::Tensor& gradient(int index) const { return floats_[1 + index]; }

  // As bytes. In kFloat32 they are a part of the first gradient, and of the weights.
  at::Tensor Outgoing(Extent extent, Format format) const;
  at::Tensor Incoming(Extent extent, Format format) const;

 private:
  void Divide(const at::Tensor& block);

  Shape shape_;
  std::shared_ptr<SharedMemory> memory_;
  std::vector<at::Tensor> floats_;
  at::Tensor encoded_out_;
  at::Tensor encoded_in_;
};

// Converts between the floats of some PortArrays and their encoded bytes, on their device and with
// GroupPort's contracts. With kFloat32 it has nothing to do.
//
// With kInt8 it keeps the residual in two versions, and adds a change to the weights only in Adopt.
// So an attempt that is dropped or skipped leaves no trace.
class PortCoder {
 public:
  explicit PortCoder(const PortArrays& arrays);

  void Encode(Extent extent, Format format) const;
  void Arrived(Extent extent, Format format) const;
  void Adopt(bool as_update);

 private:
  const PortArrays& arrays_;
  const Codec& codec_;
  at::Tensor residual_;
  at::Tensor next_residual_;
};

}  // namespace gradsum
