#include "common/codec/decode_fragments.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "common/base/instruction_sets.h"
#include "common/codec/codec.h"
#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

template <typename Real>
void AddUnaligned(const std::byte* __restrict bytes, size_t count, Real* __restrict sums) {
  for (size_t i = 0; i < count; ++i) {
    Real value = 0;
    std::memcpy(&value, bytes + i * sizeof value, sizeof value);
    sums[i] += value;
  }
}

template <typename Real>
void Add(const Fragments& fragments, Real* sums) {
  static const auto add =
      ForEachInstructionSet([]<typename Set>(Set /*set*/) {
        return &Set::template Run<AddUnaligned<Real>, const std::byte*, size_t, Real*>;
      }).front();
  // A number may lie across several fragments.
  std::array<std::byte, sizeof(Real)> cut = {};
  size_t filled = 0;
  for (Bytes rest : fragments) {
    while (!rest.empty()) {
      const size_t count = filled == 0 ? rest.size() / sizeof(Real) : 0;
      add(rest.data(), count, sums);
      sums += count;
      rest.remove_prefix(count * sizeof(Real));
      const size_t taken = std::min(rest.size(), cut.size() - filled);
      std::copy_n(rest.data(), taken, cut.data() + filled);
      rest.remove_prefix(taken);
      filled = (filled + taken) % cut.size();
      if (taken > 0 && filled == 0) add(cut.data(), 1, sums++);
    }
  }
}

}  // namespace

void DecodeFragments(Format format, const Fragments& encoded, bool add, const at::Tensor& values) {
  if (format != Format::kFloat32) {
    // These are a half or a quarter of the bytes, and the copy stays in the cache.
    thread_local std::vector<std::byte> joined;
    joined.resize(encoded.bytes());
    encoded.CopyTo(joined.data());
    CodecFor(c10::kCPU).Decode(format, WrapBytes(joined), add, values);
  } else if (!add) {
    encoded.CopyTo(MemoryOf(values).data());
  } else if (values.scalar_type() == at::kDouble) {
    Add(encoded, values.data_ptr<double>());
  } else {
    Add(encoded, values.data_ptr<float>());
  }
}

}  // namespace gradsum
