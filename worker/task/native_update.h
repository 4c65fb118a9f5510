#pragma once

#include <functional>
#include <optional>
#include <string>

#include "worker/task/native_model.h"
#include "worker/task/optimizer_fields.h"
#include "worker/task/task.h"
#include "worker/task/task_update.h"

namespace gradsum {

// Runs what a C++ task's ConfigureUpdate gave.
class NativeUpdate final : public TaskUpdate {
 public:
  NativeUpdate(Task& task, NativeModel& model, c10::Device device)
      : task_(task), model_(model), device_(device) {}

  Traits Configure() override;
  double LearningRate() override;
  void BeforeUpdate() override { Run(config_.before_update); }
  void StepOptimizers() override;
  void AfterUpdate() override { Run(config_.after_update); }
  void AfterEvaluation(const std::string& record) override;
  bool TakeStopRequest() override;
  std::pair<std::vector<at::Tensor>, double> CommonState() override { return {Save().tensors, 0}; }
  TaskState Save() override;
  void Load(TaskState state) override;

 private:
  void Run(const std::function<void()>& hook);
  void AddState(StateCodec& fields);

  Task& task_;
  NativeModel& model_;
  const c10::Device device_;
  UpdateConfig config_;
  std::optional<OptimizerFields> optimizer_fields_;
  bool stops_ = false;
};

}  // namespace gradsum
