#include "worker/devices/port_arrays.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

int64_t RoomFor(Format format, int64_t count) {
  constexpr int64_t kCacheLine = 64;
  return (EncodedBytes(format, count) + kCacheLine - 1) / kCacheLine * kCacheLine;
}

int64_t EncodedRoom(const PortArrays::Shape& shape) {
  return shape.wire == Format::kFloat32 ? 0 : RoomFor(shape.wire, shape.size);
}

int64_t TotalRoom(const PortArrays::Shape& shape) {
  return (1 + shape.gradients) * RoomFor(Format::kFloat32, shape.size) + 2 * EncodedRoom(shape);
}

at::Tensor Part(const at::Tensor& floats, Extent extent) {
  return floats.narrow(0, extent.begin, extent.size);
}

at::Tensor Part(const at::Tensor& floats, const at::Tensor& encoded, Extent extent, Format format) {
  if (format == Format::kFloat32) return Part(floats, extent).view(at::kByte);
  return encoded.narrow(0, EncodedBytes(format, extent.begin), EncodedBytes(format, extent.size));
}

}  // namespace

PortArrays::PortArrays(const Shape& shape, c10::Device device) : shape_(shape) {
  Divide(at::empty({TotalRoom(shape)}, at::TensorOptions(device).dtype(at::kByte)));
}

PortArrays::PortArrays(const Shape& shape, UniqueFd file) : shape_(shape) {
  auto memory = SharedMemory::Map(std::move(file), TotalRoom(shape));
  if (!memory.ok()) throw std::runtime_error(std::string(memory.status().message()));
  memory_ = *std::move(memory);
  Divide(WrapBytes(memory_->bytes()));
}

void PortArrays::Divide(const at::Tensor& block) {
  int64_t offset = 0;
  const auto take = [&](int64_t bytes) {
    return block.narrow(0, std::exchange(offset, offset + bytes), bytes);
  };
  for (int i = 0; i <= shape_.gradients; ++i) {
    const at::Tensor room = take(RoomFor(Format::kFloat32, shape_.size)).view(at::kFloat);
    floats_.push_back(Part(room, {0, shape_.size}));
  }
  encoded_out_ = take(EncodedRoom(shape_));
  encoded_in_ = take(EncodedRoom(shape_));
}

at::Tensor PortArrays::Outgoing(Extent extent, Format format) const {
  return Part(gradient(0), encoded_out_, extent, format);
}

at::Tensor PortArrays::Incoming(Extent extent, Format format) const {
  return Part(weights(), encoded_in_, extent, format);
}

PortCoder::PortCoder(const PortArrays& arrays)
    : arrays_(arrays), codec_(CodecFor(arrays.weights().device())) {
  if (arrays.shape().wire != Format::kInt8) return;
  residual_ = at::zeros_like(arrays.weights());
  next_residual_ = at::zeros_like(arrays.weights());
}

void PortCoder::Encode(Extent extent, Format format) const {
  if (format == Format::kFloat32) return;
  const at::Tensor gradient = Part(arrays_.gradient(0), extent);
  const at::Tensor encoded = arrays_.Outgoing(extent, format);
  if (format == Format::kBfloat16) return codec_.EncodeBfloat16(gradient, encoded);
  codec_.EncodeGradient(gradient, Part(residual_, extent), Part(next_residual_, extent), encoded);
}

void PortCoder::Arrived(Extent extent, Format format) const {
  if (format != Format::kBfloat16) return;
  codec_.Decode(format, arrays_.Incoming(extent, format), /*add=*/false,
                Part(arrays_.weights(), extent));
}

void PortCoder::Adopt(bool as_update) {
  if (arrays_.shape().wire != Format::kInt8) return;
  if (!as_update) {
    // This worker has missed a step, and can't know whether its last gradient counted.
    residual_.zero_();
    return;
  }
  std::swap(residual_, next_residual_);
  // In pieces, which bounds what a GPU needs for temporaries.
  constexpr int64_t kPiece = 1 << 24;
  for (int64_t begin = 0, size = arrays_.shape().size; begin < size; begin += kPiece) {
    const Extent piece = {begin, std::min(kPiece, size - begin)};
    codec_.Decode(Format::kInt8, arrays_.Incoming(piece, Format::kInt8), /*add=*/true,
                  Part(arrays_.weights(), piece));
  }
}

}  // namespace gradsum
