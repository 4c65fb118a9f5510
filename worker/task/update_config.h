#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <typeindex>
#include <vector>

#include "worker/task/state_fields.h"

namespace torch::optim {
class Optimizer;
class OptimizerParamState;
}  // namespace torch::optim

namespace gradsum {

// The numbers in a line of metrics.jsonl, by key. A null is NaN.
using RecordValues = std::map<std::string, double>;

// A type of per-parameter state that an optimizer keeps in Optimizer::state().
struct ParamStateType {
  // `add(StateFields&, State&)` names the members of one State, which is default-constructible.
  template <typename State, typename Add>
  static ParamStateType Of(Add add) {
    return {typeid(State), [] { return std::make_unique<State>(); },
            [add](StateFields& fields, torch::optim::OptimizerParamState& state) {
              add(fields, static_cast<State&>(state));
            }};
  }

  std::type_index type;
  std::function<std::unique_ptr<torch::optim::OptimizerParamState>()> make;
  std::function<void(StateFields&, torch::optim::OptimizerParamState&)> add;
};

// A task's own optimizers, its hooks, and the state that they keep. Every member is optional.
// Hooks run on every device, with gradients off. See docs/cpp-tasks.md.
struct UpdateConfig {
  // They replace the job's optimizer, and are stepped in this order.
  std::vector<std::shared_ptr<torch::optim::Optimizer>> optimizers;
  // Sees the whole batch's gradient in each parameter's grad(), before the job's clipping.
  std::function<void()> before_update;
  std::function<void()> after_update;
  std::function<void(const RecordValues& results)> after_evaluation;
  // Names all state that changes in training, apart from the model and the optimizers.
  std::function<void(StateFields&)> checkpointed;
  // The types of per-parameter state that are not LibTorch's own.
  std::vector<ParamStateType> param_states;
};

struct TaskProgress {
  int64_t steps_done = 0;
  int64_t epochs_done = 0;
  // Unknown until the task has built its data sets.
  std::optional<int64_t> steps_per_epoch;
  std::optional<int64_t> total_steps;
  // Of the last committed step. Empty before the first step, and while samples are loaded.
  RecordValues record;
  // True on one device, and never in a call that only tries the task out.
  bool is_leader = false;
};

// How far training has come. In Dataset::Get, Collate and Counts, it describes the step that the
// samples are for. Any thread may call it.
TaskProgress progress();

// Ends the job as finished. Throws unless it is called from a hook.
void stop();

}  // namespace gradsum
