#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "worker/task/output.h"

namespace gradsum {

// A loss or a metric, in whichever language the task gave it.
struct Term {
  enum class Form : uint8_t { kMean, kSum, kScalar };

  Form form = Form::kMean;
  // A scalar's `total` is its value, and its `count` the call's samples.
  Number total = 0;
  Number count = 0;
  double weight = 1;
  double floor = 0;
  double eps = 0;
  double min_count = 0;
  // Only for a scalar: its derivative by each of StepResult::means, undefined where it is 0.
  std::vector<at::Tensor> slopes;
};

// One call of one of torch's mean losses.
struct MeanLoss {
  // The same for the calls on other parts of the batch that one device would make as one.
  std::string key;
  at::Tensor value;
  Number divisor = 0;
};

// The names of the task's own attributes start with this prefix. The model's don't.
inline constexpr char kTasksOwnPrefix[] = "self.";

// What a call did to state that is outside the state_dict, such as a Python counter.
struct AttributeChange {
  // Why the change could not be committed.
  enum class Obstacle : uint8_t { kNone, kNotStorable, kOutsideModel, kGenerator };

  std::string name;
  // For Workload::SetAttribute. With an obstacle, the value serves only for comparing.
  std::string value;
  // Differs if the attribute has been given another object.
  uint64_t identity = 0;
  // A number, a flag, a string or None.
  bool is_plain = false;
  // The value has another shape or type than before, as a cache has after it was rebuilt.
  bool was_rebuilt = false;
  Obstacle obstacle = Obstacle::kNone;
};

// What some consecutive samples give for a whole-batch loss under one name.
struct GatheredValue {
  // One tensor with a row for each sample, or else the tensors in the list's entries, in order.
  std::vector<at::Tensor> tensors;
  bool is_list = false;
  // For each sample in a list, the rest of its entry, as bytes that only the Workload can read.
  std::vector<std::string> entries;
};

struct Gathered {
  // Not counting unreadable samples.
  int64_t samples = 0;
  std::map<std::string, GatheredValue> values;
};

// What one call of a task's step came to.
struct StepResult {
  std::map<std::string, Term> losses;
  std::map<std::string, Term> metrics;
  // In evaluation: none, or one for each sample, as bytes that only Workload::Evaluate can read.
  std::vector<std::string> predictions;
  Gathered gathered;
  // In training: bytes for TaskUpdate::Receive, or none.
  std::string collected;

  // The rest is what the step was seen to do.
  std::vector<MeanLoss> means;
  // How often each place in the task called a mean loss.
  std::map<std::string, int> mean_sites;
  // What the step divided single numbers by, in order, as for a mean that is written by hand.
  std::vector<Number> other_divisors;
  std::vector<AttributeChange> attributes;
};

}  // namespace gradsum
