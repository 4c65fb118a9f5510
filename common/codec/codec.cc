#include "common/codec/codec.h"

namespace gradsum {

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

const Codec& CodecFor(c10::Device device) {
  // Never destroyed, since threads may still use the codecs while the process exits.
  static const Codec* const cpu = MakeVectorCodecs().front().release();
  static const Codec* const other = MakeOperatorCodec().release();
  return device.is_cpu() ? *cpu : *other;
}

}  // namespace gradsum
