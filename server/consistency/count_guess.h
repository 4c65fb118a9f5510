#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Most losses have the same counts in every full batch. Devices that are told to assume so need no
// exchange before backward, at the price of a redone step when that is wrong.
class CountGuess {
 public:
  // For an attempt at a full batch. Adds the counts once they have stayed the same for long enough.
  void AddTo(v1::Assignment& assignment) const {
    if (IsMade()) assignment.mutable_assumed_counts()->insert(last_.begin(), last_.end());
  }

  // Takes that attempt's total, and returns false if it assumed wrongly. That makes guesses rarer.
  bool Check(const v1::Report& total) {
    std::map<std::string, double> counts(total.divisors().begin(), total.divisors().end());
    for (const v1::Term& loss : total.losses()) {
      if (!loss.is_sum()) counts[loss.name()] = loss.count();
    }
    if (counts == last_) {
      ++streak_;
      return true;
    }
    const bool was_made = IsMade();
    if (was_made) needed_streak_ *= kBackOff;
    last_.swap(counts);
    streak_ = 0;
    return !was_made;
  }

 private:
  static constexpr int64_t kBackOff = 8;

  bool IsMade() const { return streak_ >= needed_streak_ && !last_.empty(); }

  std::map<std::string, double> last_;
  int64_t streak_ = 0;
  int64_t needed_streak_ = kBackOff;
};

}  // namespace gradsum
