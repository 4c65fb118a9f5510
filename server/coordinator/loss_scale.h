#pragma once

#include <algorithm>

namespace gradsum {

// The one factor on an fp16 job's loss, as torch.amp.GradScaler would choose it, except that an
// overflow redoes the step where that skips it.
class LossScale {
 public:
  static constexpr double kInitial = 65536;
  static constexpr int kStepsToGrow = 2000;

  double value() const { return value_; }

  // Halves the scale. Returns false, and restores it, once it is clear that no scale will help.
  bool Shrink() {
    good_steps_ = 0;
    const bool can_shrink = value_ > 1;
    value_ = can_shrink ? value_ / 2 : last_good_;
    return can_shrink;
  }

  void NoteGoodStep() {
    last_good_ = value_;
    if (++good_steps_ % kStepsToGrow == 0) value_ = std::min(2 * value_, kInitial * kInitial);
  }

 private:
  double value_ = kInitial;
  double last_good_ = kInitial;
  int good_steps_ = 0;
};

}  // namespace gradsum
