#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "worker/task/data.h"
#include "worker/verify/measurement.h"

namespace gradsum {

// Remembers what calls of the step have shown that bears on whether a batch may be split: which
// terms there are, how they are made up, which are 0 or not finite, and which divisors vary. A
// comparison says nothing about a trait that none of its calls had.
class CallTraits {
 public:
  enum class News : uint8_t { kNone, kOfAMetric, kOfALoss };

  // Adds the call's traits, and says what was new among them.
  News Add(Split split, const Measurement::Call& call);

 private:
  struct Divisor {
    double value = 0;
    double per_sample = 0;
  };

  std::set<std::string> seen_;
  // Each divisor as it was first seen.
  std::map<std::string, Divisor> divisors_;
};

}  // namespace gradsum
