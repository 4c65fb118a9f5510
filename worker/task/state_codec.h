#pragma once

#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "worker/task/state_fields.h"
#include "worker/task/task_update.h"

namespace gradsum {

// Fields that are being saved to a TaskState or loaded from one. The tree is one flat JSON object.
class StateCodec : public StateFields {
 public:
  // Puts `name` and a slash before the names that `add` adds.
  void Within(const std::string& name, absl::FunctionRef<void()> add);

 protected:
  std::string prefix_;
};

using AddFields = absl::FunctionRef<void(StateCodec&)>;

// Both throw. `device` is the model's.
TaskState SaveFields(c10::Device device, AddFields add);
// A field that shares its memory with one of the `model`'s tensors is replaced, not written to.
void LoadFields(TaskState state, c10::Device device, const std::vector<at::Tensor>& model,
                AddFields add);

}  // namespace gradsum
