#pragma once

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/codec/format.h"

namespace gradsum {

// Turns floats into the lossy formats and back. All tensors of a call are flat and dense, lie on
// one device and don't overlap. `encoded` has EncodedBytes bytes, at an even address. Thread-safe.
class Codec {
 public:
  virtual ~Codec() = default;

  virtual const char* name() const = 0;

  virtual void EncodeBfloat16(const at::Tensor& values, const at::Tensor& encoded) const = 0;

  // Error feedback: encodes gradient + residual as kInt8, and leaves what that loses in
  // `next_residual`, to be sent with the next gradient.
  virtual void EncodeGradient(const at::Tensor& gradient, const at::Tensor& residual,
                              const at::Tensor& next_residual, const at::Tensor& encoded) const = 0;

  // Encodes target - held as kInt8. `next_held` gets the very bits that a receiver has after adding
  // it to `held`, so what is lost is part of the next change.
  virtual void EncodeChange(const at::Tensor& target, const at::Tensor& held,
                            const at::Tensor& next_held, const at::Tensor& encoded) const = 0;

  // Replaces `values`, or adds to them.
  virtual void Decode(Format format, const at::Tensor& encoded, bool add,
                      const at::Tensor& values) const = 0;
};

// The fastest codec for tensors on `device`. All codecs give the same bits.
const Codec& CodecFor(c10::Device device);

// For the CPU: a codec for each instruction set that this processor has, fastest first.
std::vector<std::unique_ptr<Codec>> MakeVectorCodecs();
// For any device: LibTorch's operators, on the current stream.
std::unique_ptr<Codec> MakeOperatorCodec();

}  // namespace gradsum
