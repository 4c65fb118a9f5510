#pragma once

#include <algorithm>
#include <cstdint>

#include "gradsum/v1/checkpoint.pb.h"

namespace gradsum {

// The one factor on an fp16 job's loss, as torch.amp.GradScaler would choose it, except that an
// overflow redoes the step, where GradScaler would skip the step.
class LossScale {
 public:
  static constexpr double kInitial = 65536;
  // The gradient of a loss that is a sum over many samples can overflow with no scale at all.
  static constexpr double kSmallest = 1 / kInitial;
  static constexpr int kStepsToGrow = 2000;

  LossScale() = default;
  explicit LossScale(const v1::LossScaleState& state)
      : value_(state.value()), last_good_(state.last_good()), good_steps_(state.good_steps()) {}

  v1::LossScaleState State() const {
    v1::LossScaleState state;
    state.set_value(value_);
    state.set_last_good(last_good_);
    state.set_good_steps(good_steps_);
    return state;
  }

  double value() const { return value_; }

  // Halves the scale. If no scale will help, restores the last good scale and returns false.
  bool Shrink() {
    good_steps_ = 0;
    const bool can_shrink = value_ > kSmallest;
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
  int64_t good_steps_ = 0;
};

}  // namespace gradsum
