#include <limits>

#include <ATen/ops/add.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/sub.h>

#include "common/codec/codec.h"

namespace gradsum {
namespace {

at::Tensor Scales(const at::Tensor& encoded) {
  return encoded.view(at::kBFloat16).view({-1, kInt8BlockBytes / 2}).narrow(1, 0, 1);
}

at::Tensor Multiples(const at::Tensor& encoded) {
  return encoded.view(at::kChar).view({-1, kInt8BlockBytes}).narrow(1, 2, kInt8Block);
}

at::Tensor DecodeInt8(const at::Tensor& encoded, int64_t count) {
  return Multiples(encoded).mul(Scales(encoded).to(at::kFloat)).view({-1}).narrow(0, 0, count);
}

// Step for step as vector_codec.cc. Returns the values as they will be decoded.
at::Tensor EncodeInt8(const at::Tensor& values, const at::Tensor& encoded) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const int64_t missing = -values.numel() & (kInt8Block - 1);
  const at::Tensor blocks =
      (missing == 0 ? values : at::constant_pad_nd(values, {0, missing})).view({-1, kInt8Block});
  const at::Tensor scales = blocks.abs().amax(1, /*keepdim=*/true);
  scales.nan_to_num_(kInfinity, kInfinity).mul_(1.0F / 127);
  scales.clamp_min_(std::numeric_limits<float>::min());
  scales.view(at::kInt).add_(0xFFFF).bitwise_and_(~0xFFFF);
  Scales(encoded).copy_(scales);
  Multiples(encoded).copy_(blocks.mul(scales.reciprocal()).round_());
  return DecodeInt8(encoded, values.numel());
}

class OperatorCodec final : public Codec {
 public:
  const char* name() const override { return "operators"; }

  void EncodeBfloat16(const at::Tensor& values, const at::Tensor& encoded) const override {
    encoded.view(at::kBFloat16).copy_(values);
  }
  void EncodeGradient(const at::Tensor& gradient, const at::Tensor& residual,
                      const at::Tensor& next_residual, const at::Tensor& encoded) const override {
    at::Tensor sum = next_residual;
    at::add_out(sum, gradient, residual);
    sum.sub_(EncodeInt8(sum, encoded));
  }
  void EncodeChange(const at::Tensor& target, const at::Tensor& held, const at::Tensor& next_held,
                    const at::Tensor& encoded) const override {
    at::Tensor result = next_held;
    at::add_out(result, held,
                EncodeInt8(at::sub(target, held).masked_fill_(target.eq(held), 0), encoded));
  }

 private:
  void Decode(Format format, const at::Tensor& encoded, bool add,
              const at::Tensor& values) const override {
    const at::Tensor decoded =
        format == Format::kInt8 ? DecodeInt8(encoded, values.numel()) : encoded.view(at::kBFloat16);
    if (add) {
      values.add_(decoded);
    } else {
      values.copy_(decoded);
    }
  }
};

}  // namespace

std::unique_ptr<Codec> MakeOperatorCodec() { return std::make_unique<OperatorCodec>(); }

}  // namespace gradsum
