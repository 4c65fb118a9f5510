#include "common/config/sample_order.h"

#include <algorithm>
#include <bit>

#include "common/base/random.h"

namespace gradsum {
namespace {

// These constants decide users' results. With narrower halves or fewer Feistel rounds, some orders
// of a tiny dataset come up more often than others.
constexpr uint64_t kMinHalfBits = 3;
constexpr int kRounds = 8;

// A Feistel network: for any key, a permutation of the numbers of 2 * half_bits bits.
uint64_t Permute(uint64_t value, uint64_t half_bits, uint64_t key) {
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  uint64_t left = value >> half_bits;
  uint64_t right = value & mask;
  for (int round = 0; round < kRounds; ++round) {
    key = Mix(key);
    left ^= Mix(key ^ right) & mask;
    std::swap(left, right);
  }
  return (left << half_bits) | right;
}

}  // namespace

int64_t SampleAt(const v1::Job& job, int64_t dataset_size, int64_t epoch, int64_t position) {
  if (!job.shuffle()) return position;
  const auto size = static_cast<uint64_t>(dataset_size);
  const auto half_bits = std::max<uint64_t>(kMinHalfBits, (std::bit_width(size - 1) + 1) / 2);
  const uint64_t key = DeriveSeed(job.seed(), SeedUse::kOrder, {epoch});
  // Following the permutation's cycle until it is back in range permutes the range.
  auto index = static_cast<uint64_t>(position);
  do {
    index = Permute(index, half_bits, key);
  } while (index >= size);
  return static_cast<int64_t>(index);
}

}  // namespace gradsum
