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

// The check in every run: compares a few batches whole and split before a device first trains on a
// part of one, and again when a call gives something that the check hasn't seen. Does nothing in a
// job with `verify: false`. Throws an InputError with the cause of a difference.
class SplitCheck {
 public:
  // Gets a line for the user, or "" to say only that the check goes on.
  using OnProgress = std::function<void(std::string)>;

  SplitCheck(TaskRunner& runner, TaskStudy& study, OnProgress on_progress)
      : runner_(runner), study_(study), on_progress_(std::move(on_progress)) {}

  // Call it before each attempt, with the size of its first pass. It does its work once. With
  // `fills_memory`, no call of the check has more samples than that, unless that is 1.
  void Start(bool splits, int64_t pass_size, bool fills_memory);

  // If the call showed something new, CatchUp must check it before its report is used. Calls
  // nothing of the task's.
  bool Recognizes(const SampleRequest& samples, const Measurement::Call& call);
  void CatchUp();

  // Makes `failure` an error with a remedy, if the step fails only on a part of a batch.
  absl::Status Explain(const absl::Status& failure);

 private:
  void CompareBatches(Split split, int64_t batches, bool splits);
  // Returns the first failure of a whole batch.
  absl::Status Judge(const std::vector<Trial>& trials);

  TaskRunner& runner_;
  TaskStudy& study_;
  const OnProgress on_progress_;
  bool started_ = false;
  bool compared_ = false;
  // The samples in one of the check's batches.
  int64_t batch_size_ = 4;
  CallTraits traits_;
  std::vector<SampleRequest> unchecked_;
  std::map<Split, SampleRequest> last_checked_;
  int minor_checks_ = 0;
  absl::Time last_line_;
};

}  // namespace gradsum
