#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/base/shared_memory.h"
#include "common/codec/format.h"
#include "common/layout/extent.h"

namespace gradsum {

// The flat arrays behind a StagingArea, in one block of memory: the staged weights, some devices'
// gradients and, with a lossy wire, the encoded bytes of each direction. Throws.
class StagingArrays {
 public:
  struct Shape {
    int64_t size = 0;
    Format wire = Format::kFloat32;
    int gradients = 1;
    // What is pulled replaces the first gradient, so the staged weights take no room.
    bool in_place = false;
    // Room for the owner's own use. In memory from a file, it starts as zeros.
    int64_t spare_bytes = 0;
  };

  StagingArrays(const Shape& shape, c10::Device device);
  // In host memory that other processes can map. `file` is from NewMemoryFile.
  StagingArrays(const Shape& shape, UniqueFd file);

  const Shape& shape() const { return shape_; }
  // Null unless the arrays were made from a file.
  const std::shared_ptr<SharedMemory>& memory() const { return memory_; }

  const at::Tensor& weights() const { return floats_[0]; }
  const at::Tensor& gradient(int index) const { return floats_[1 + index]; }
  const at::Tensor& spare() const { return spare_; }

  // The bytes that travel. In kFloat32 these are views of the first gradient and of the weights.
  at::Tensor Outgoing(Extent extent, Format format) const;
  at::Tensor Incoming(Extent extent, Format format) const;

 private:
  void Divide(const at::Tensor& block);

  Shape shape_;
  std::shared_ptr<SharedMemory> memory_;
  std::vector<at::Tensor> floats_;
  at::Tensor encoded_out_;
  at::Tensor encoded_in_;
  at::Tensor spare_;
};

}  // namespace gradsum
