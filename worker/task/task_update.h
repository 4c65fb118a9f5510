#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace gradsum {

// What a task keeps beside its model, as plain data.
struct TaskState {
  // JSON that only the task's language can read, or empty. It refers to `tensors` by position.
  std::string tree;
  // Dense, on any device, and of a type that ToDtype knows.
  std::vector<at::Tensor> tensors;
};

// A task's own optimizers, its hooks, and the state that they keep. Methods throw, and are called
// from one thread. All but Configure are called with gradients off and the model in training mode.
class TaskUpdate {
 public:
  struct Traits {
    bool has_optimizers = false;
    bool has_before_update = false;
    // The name of a member that makes the task need these calls, such as "after_update". Or empty.
    std::string first_member;
  };

  virtual ~TaskUpdate() = default;

  // Called once, with the model on its device and the starting weights in it. Also refuses state
  // that Save would not cover.
  virtual Traits Configure() = 0;

  // The learning rate of the first optimizer's first group.
  virtual double LearningRate() = 0;

  // Comes before a commit's hooks, with the fields of v1::Commit that have these names.
  virtual void Receive(const std::vector<std::string>& /*collected*/,
                       const std::map<std::string, double>& /*collected_numbers*/) {}
  virtual void BeforeUpdate() = 0;
  // Steps each of the task's optimizers on the parameters' `grad`.
  virtual void StepOptimizers() = 0;
  // When these two return, what the hooks did to the model shows in the tensors that
  // Workload::State gave, even where they replaced a buffer. `record` is a line of metrics.jsonl.
  virtual void AfterUpdate() = 0;
  virtual void AfterEvaluation(const std::string& record) = 0;
  // Whether a hook has called gradsum.stop() since this was last called.
  virtual bool TakeStopRequest() = 0;
  // The metrics that have been logged since this was last called.
  virtual std::map<std::string, double> TakeLogged() { return {}; }

  // What every device must agree on outside the model's state_dict: the tensors of the task's named
  // state, and a hash of its modules' modes.
  virtual std::pair<std::vector<at::Tensor>, double> CommonState() = 0;

  // Copies no tensor if it can avoid it, so the result is valid only until the next other call.
  virtual TaskState Save() = 0;
  // Takes what Save gave, perhaps on another kind of device. The tensors are on the CPU, and are
  // the callee's to keep. The model's tensors and the step's attributes have been restored already.
  virtual void Load(TaskState state) = 0;
};

}  // namespace gradsum
