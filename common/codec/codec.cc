#include "common/codec/codec.h"

namespace gradsum {

const Codec& CodecFor(c10::Device device) {
  // Never destroyed, since threads may still use the codecs while the process exits.
  static const Codec* const cpu = MakeVectorCodecs().front().release();
  static const Codec* const other = MakeOperatorCodec().release();
  return device.is_cpu() ? *cpu : *other;
}

}  // namespace gradsum
