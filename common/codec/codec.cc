#include "common/codec/codec.h"

#include "common/codec/kernels.h"

namespace gradsum {
namespace {

float* Floats(const at::Tensor& tensor) { return tensor.data_ptr<float>(); }
std::byte* Raw(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

class VectorCodec final : public Codec {
 public:
  explicit VectorCodec(const Kernels& kernels) : kernels_(kernels) {}

  void EncodeBfloat16(const at::Tensor& values, const at::Tensor& encoded) const override {
    kernels_.encode_bfloat16(Floats(values), values.numel(), Raw(encoded));
  }
  void EncodeGradient(const at::Tensor& gradient, const at::Tensor& residual,
                      const at::Tensor& next_residual, const at::Tensor& encoded) const override {
    kernels_.encode_gradient(Floats(gradient), Floats(residual), gradient.numel(),
                             Floats(next_residual), Raw(encoded));
  }
  void EncodeChange(const at::Tensor& target, const at::Tensor& held, const at::Tensor& next_held,
                    const at::Tensor& encoded) const override {
    kernels_.encode_change(Floats(target), Floats(held), target.numel(), Floats(next_held),
                           Raw(encoded));
  }

 private:
  void DecodeLossy(Format format, const at::Tensor& encoded, bool add,
                   const at::Tensor& values) const override {
    const auto decode = format == Format::kInt8 ? kernels_.decode_int8 : kernels_.decode_bfloat16;
    decode(Raw(encoded), values.numel(), add, Floats(values));
  }

  const Kernels kernels_;
};

}  // namespace

void Codec::Decode(Format format, const at::Tensor& encoded, bool add,
                   const at::Tensor& values) const {
  if (format != Format::kFloat32) {
    DecodeLossy(format, encoded, add, values);
  } else if (add) {
    values.add_(encoded.view(at::kFloat));
  } else {
    values.copy_(encoded.view(at::kFloat));
  }
}

std::unique_ptr<Codec> MakeVectorCodec(const Kernels& kernels) {
  return std::make_unique<VectorCodec>(kernels);
}

const Codec& CodecFor(c10::Device device) {
  // Never destroyed, since threads may still use the codecs while the process exits.
  static const Codec* const cpu = MakeVectorCodec(SupportedKernels().front()).release();
  static const Codec* const other = MakeOperatorCodec().release();
  return device.is_cpu() ? *cpu : *other;
}

}  // namespace gradsum
