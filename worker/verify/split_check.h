#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "worker/verify/call_traits.h"
#include "worker/verify/comparison.h"
#include "worker/verify/study.h"

namespace gradsum {

// The check in every run. It compares a few batches whole and split before a device first trains on
// a part of a batch, again when a call shows something new, at ever longer intervals, and before
// the last step. It does nothing in a job with `verify: false`. Throws an InputError with the cause
// of a difference.
class SplitCheck {
 public:
  // Gets a line for the user, or "" to say only that the check goes on.
  using OnProgress = std::function<void(std::string)>;

  struct Attempt {
    // The steps taken before this attempt.
    int64_t steps = 0;
    v1::Range first_pass;
    bool splits = false;
    // The device has no room for more samples at once.
    bool fills_memory = false;
    bool is_last = false;
  };

  SplitCheck(TaskRunner& runner, TaskStudy& study, OnProgress on_progress)
      : runner_(runner), study_(study), on_progress_(std::move(on_progress)) {}

  // Makes the checks that are due.
  void Before(const Attempt& attempt);

  // If the call showed something new, CatchUp must check it before its report is used. Calls
  // nothing of the task's.
  bool Recognizes(const SampleRequest& samples, const Measurement::Call& call);
  void CatchUp();

  // Makes `failure` an error with a remedy, if the step fails only on a part of a batch.
  absl::Status Explain(const absl::Status& failure);

 private:
  void CheckFirst(const Attempt& attempt);
  void CheckAgain(const v1::Range& upcoming);
  void CompareBatches(Split split, int64_t batches, bool splits, bool with_gradients = true);
  void CheckUntrainedTensors();
  Comparison CompareWithProgress(Probe& probe, const std::vector<Trial>& trials);
  // Returns the first failure of a whole batch.
  absl::Status Judge(const std::vector<Trial>& trials);

  TaskRunner& runner_;
  TaskStudy& study_;
  const OnProgress on_progress_;
  bool tried_evaluation_ = false;
  // After how many steps to check again. 0 until the first check of a split.
  int64_t next_check_ = 0;
  int64_t last_check_ = 0;
  // The samples that follow this device's first pass.
  v1::Range upcoming_;
  // The samples in one of the check's batches.
  int64_t batch_size_ = 4;
  CallTraits traits_;
  std::vector<SampleRequest> unchecked_;
  std::map<Split, SampleRequest> last_checked_;
  // How often each kind of news has led to a check.
  std::map<CallTraits::News, int> checks_;
  absl::Time last_line_;
};

}  // namespace gradsum
