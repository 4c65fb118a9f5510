#pragma once

#include <cstdint>
#include <memory>

#include "tests/end_to_end/problems/knobs.h"
#include "worker/task/data.h"

namespace gradsum::test {

inline constexpr int64_t kVocabulary = 11;
inline constexpr int64_t kFeatures = 5;
inline constexpr int64_t kIgnoredLabel = -100;

// Both are null for a split with no samples.

// Fields: tokens, labels, features, size, positive, rare. Counts differ widely between shares.
std::unique_ptr<Dataset> TaggerData(const Knobs& knobs, Split split);

// Fields: index, features, target, weight, noise, healthy.
std::unique_ptr<Dataset> RegressionData(const Knobs& knobs, Split split);

}  // namespace gradsum::test
