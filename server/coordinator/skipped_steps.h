#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include <absl/status/status.h>

#include "gradsum/v1/checkpoint.pb.h"
#include "server/metrics/record.h"

namespace gradsum {

// The recent steps that were not finite, and what they say about the weights. Such a step comes of
// bad samples, or of weights that have diverged.
class SkippedSteps {
 public:
  static constexpr int kWindow = 100;

  SkippedSteps(int64_t most, const v1::Position& resumed);
  void AddTo(v1::Position& position) const;

  // Call it with every step.
  void Note(const Record& step);
  // What was not finite in the last one that was skipped.
  const std::string& cause() const { return cause_; }

  // While this isn't 0, no step has shown that the present weights give a finite loss.
  int in_a_row() const { return in_a_row_; }
  // Says whether they gave one on a batch that earlier weights had trained on.
  void NoteTrial(bool finite);
  void NoteNonFiniteWeights() { diverged_ = true; }
  // The weights are not worth saving.
  bool diverged() const { return diverged_; }
  // It takes a trial to tell.
  bool in_doubt() const { return in_a_row_ > 0 && !diverged_; }

  // For a run that has stopped on them, and goes on with a change.
  void ForgiveIfTooMany();

  // kAborted if the job must fail.
  absl::Status Check() const;

 private:
  bool too_many() const { return std::ssize(steps_) > most_; }

  int64_t most_;
  std::deque<int64_t> steps_;
  int in_a_row_ = 0;
  bool diverged_ = false;
  std::string cause_;
};

}  // namespace gradsum
