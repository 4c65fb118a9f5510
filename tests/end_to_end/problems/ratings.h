#pragma once

#include <cmath>
#include <cstdint>

// Users' ratings of items, predicted as the sum of a weight of each and a bias.
namespace gradsum::test::ratings {

inline constexpr int64_t kSamples = 24;
inline constexpr int64_t kUsers = 17;
inline constexpr int64_t kItems = 19;

inline int64_t User(int64_t sample) { return sample * sample % kUsers; }
inline int64_t Item(int64_t sample) { return sample * 5 % kItems; }
inline double Rating(int64_t sample) { return std::sin(static_cast<double>(sample)); }

}  // namespace gradsum::test::ratings
