#pragma once

#include <cstdint>
#include <initializer_list>

namespace gradsum {

// The SplitMix64 output function: a bijection that spreads every input bit over the result.
constexpr uint64_t Mix(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// Keeps apart the random streams that come from one job seed. The values decide users' results.
enum class SeedUse : uint8_t {
  kOrder = 1,
  kTrainSample = 2,
  kEvalSample = 3,
  kPass = 4,
  kRow = 5,
  kHook = 6,
  kBatchLoss = 7
};

// The same on every platform and in every release.
constexpr uint64_t DeriveSeed(uint64_t seed, SeedUse use, std::initializer_list<int64_t> parts) {
  uint64_t state = Mix(Mix(seed) ^ static_cast<uint64_t>(use));
  for (const int64_t part : parts) state = Mix(state ^ static_cast<uint64_t>(part));
  return state;
}

}  // namespace gradsum
