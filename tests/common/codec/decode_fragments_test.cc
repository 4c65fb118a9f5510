#include "common/codec/decode_fragments.h"

#include <random>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

constexpr int64_t kCount = 300;

// Copies of `bytes` in pieces of random sizes, each at an odd address.
struct Scattered {
  Scattered(Bytes bytes, unsigned seed) : memory(2 * bytes.size() + 1) {
    std::mt19937 random(seed);
    const size_t longest = seed % 2 == 0 ? 9 : 400;
    for (std::byte* next = memory.data() + 1; !bytes.empty();) {
      const Bytes piece = bytes.subspan(0, 1 + random() % longest);
      fragments.Append({next, piece.size()});
      next = std::ranges::copy(piece, next).out + piece.size() % 2;
      bytes.remove_prefix(piece.size());
    }
  }

  std::vector<std::byte> memory;
  Fragments fragments;
};

TEST(DecodeFragments, AddsOrCopiesNumbersWhereverTheyAreCut) {
  for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
    const at::Tensor values = at::arange(kCount, type).div(7);
    for (unsigned seed = 0; seed < 20; ++seed) {
      const Scattered sent(MemoryOf(values), seed);
      const at::Tensor sum = at::ones({kCount}, type);
      DecodeFragments(Format::kFloat32, sent.fragments, /*add=*/true, sum);
      EXPECT_TRUE(sum.equal(values.add(1))) << seed;
      DecodeFragments(Format::kFloat32, sent.fragments, /*add=*/false, sum);
      EXPECT_TRUE(sum.equal(values)) << seed;
    }
  }
}

TEST(DecodeFragments, JoinsALossyFormat) {
  const at::Tensor halves = at::arange(kCount, at::kFloat).div(7).to(at::kBFloat16);
  const at::Tensor sum = at::ones({kCount});
  DecodeFragments(Format::kBfloat16, Scattered(MemoryOf(halves), 0).fragments, /*add=*/true, sum);
  EXPECT_TRUE(sum.equal(halves.to(at::kFloat).add(1)));
}

}  // namespace
}  // namespace gradsum
