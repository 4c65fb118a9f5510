#include "common/codec/staging_arrays.h"

#include <stdexcept>
#include <string>
#include <utility>

#include <ATen/ops/empty.h>

#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

int64_t RoomFor(Format format, int64_t count) {
  constexpr int64_t kCacheLine = 64;
  return (EncodedBytes(format, count) + kCacheLine - 1) / kCacheLine * kCacheLine;
}

int64_t EncodedRoom(const StagingArrays::Shape& shape) {
  return shape.wire == Format::kFloat32 ? 0 : RoomFor(shape.wire, shape.size);
}

int64_t TotalRoom(const StagingArrays::Shape& shape) {
  return ((shape.in_place ? 0 : 1) + shape.gradients) * RoomFor(Format::kFloat32, shape.size) +
         2 * EncodedRoom(shape) + shape.spare_bytes;
}

at::Tensor Part(const at::Tensor& floats, Extent extent) {
  return floats.narrow(0, extent.begin, extent.size);
}

at::Tensor Part(const at::Tensor& floats, const at::Tensor& encoded, Extent extent, Format format) {
  if (format == Format::kFloat32) return Part(floats, extent).view(at::kByte);
  return encoded.narrow(0, EncodedBytes(format, extent.begin), EncodedBytes(format, extent.size));
}

}  // namespace

StagingArrays::StagingArrays(const Shape& shape, c10::Device device) : shape_(shape) {
  Divide(at::empty({TotalRoom(shape)}, at::TensorOptions(device).dtype(at::kByte)));
}

StagingArrays::StagingArrays(const Shape& shape, UniqueFd file) : shape_(shape) {
  auto memory = SharedMemory::Map(std::move(file), TotalRoom(shape));
  if (!memory.ok()) throw std::runtime_error(std::string(memory.status().message()));
  memory_ = *std::move(memory);
  Divide(WrapBytes(memory_->bytes()));
}

void StagingArrays::Divide(const at::Tensor& block) {
  int64_t offset = 0;
  const auto take = [&](int64_t bytes) {
    return block.narrow(0, std::exchange(offset, offset + bytes), bytes);
  };
  for (int i = shape_.in_place ? 1 : 0; i <= shape_.gradients; ++i) {
    const at::Tensor room = take(RoomFor(Format::kFloat32, shape_.size)).view(at::kFloat);
    floats_.push_back(Part(room, {0, shape_.size}));
  }
  if (shape_.in_place) floats_.insert(floats_.begin(), floats_.front());
  encoded_out_ = take(EncodedRoom(shape_));
  encoded_in_ = take(EncodedRoom(shape_));
  spare_ = take(shape_.spare_bytes);
}

at::Tensor StagingArrays::Outgoing(Extent extent, Format format) const {
  return Part(gradient(0), encoded_out_, extent, format);
}

at::Tensor StagingArrays::Incoming(Extent extent, Format format) const {
  return Part(weights(), encoded_in_, extent, format);
}

}  // namespace gradsum
