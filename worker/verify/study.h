#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/model/task_runner.h"
#include "worker/verify/attribute_roles.h"

namespace gradsum {

// What a device has to know about its task to run a part of a batch, found by trying the step out:
// at the start, and whenever a call does something new. Throws.
class TaskStudy {
 public:
  explicit TaskStudy(TaskRunner& runner) : runner_(runner) {}

  // Both run the step on two samples, and leave it to a real call to report a failure. TryTraining
  // returns the parameters' indices in the order that backward finishes them.
  std::vector<int> TryTraining();
  void TryEvaluation();

  // A scalar loss has one of torch's mean losses in it.
  bool needs_divisors() const { return needs_divisors_; }
  // A trained parameter that the trial changed, or "".
  const std::string& changed_parameter() const { return changed_parameter_; }
  // A layer normalizes over the batch even in eval mode.
  bool evaluates_whole_batches() const { return evaluates_whole_batches_; }
  // The task has a whole-batch loss, as far as was known before any evaluation.
  bool gathers() const { return gathers_; }

  // If the call did something new, its result can't be used, and CatchUp must come before the next.
  bool Recognizes(const SampleRequest& samples, uint64_t seed, const StepResult& result);
  void CatchUp();

  // Adds a recognized training call's changes to its report, and throws if a change can't commit.
  void AddAttributeChanges(const std::vector<AttributeChange>& changes, bool splits,
                           v1::Report& report) const;

 private:
  struct Question {
    SampleRequest samples;
    uint64_t seed = 0;
    StepResult seen;
  };

  void Answer(Probe& probe, const Question& question);
  std::map<std::string, AttributeRole>& RolesIn(Split split) {
    return split == Split::kTrain ? training_roles_ : evaluation_roles_;
  }

  TaskRunner& runner_;
  std::map<std::string, AttributeRole> training_roles_;
  std::map<std::string, AttributeRole> evaluation_roles_;
  std::optional<Question> question_;
  std::string changed_parameter_;
  bool needs_divisors_ = false;
  bool evaluates_whole_batches_ = false;
  bool gathers_ = false;
};

}  // namespace gradsum
