#include "worker/task/native_update.h"

#include <set>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <torch/optim/optimizer.h>

#include "worker/task/native_progress.h"

namespace gradsum {
namespace {

std::string FirstMember(const UpdateConfig& config) {
  if (!config.optimizers.empty()) return "optimizers";
  if (config.before_update) return "before_update";
  if (config.after_update) return "after_update";
  if (config.after_evaluation) return "after_evaluation";
  return config.checkpointed ? "checkpointed" : "";
}

}  // namespace

TaskUpdate::Traits NativeUpdate::Configure() {
  config_ = task_.ConfigureUpdate(model_.module());
  model_.ApplyMode();
  optimizer_fields_.emplace(model_.module(), config_.param_states);
  std::set<const void*> seen;
  for (const auto& optimizer : config_.optimizers) {
    if (!optimizer) throw InputError("ConfigureUpdate gave a null optimizer");
    if (!seen.insert(optimizer.get()).second) {
      throw InputError("ConfigureUpdate gave the same optimizer twice");
    }
    optimizer_fields_->Check(*optimizer);
  }
  return {.has_optimizers = !config_.optimizers.empty(),
          .has_before_update = config_.before_update != nullptr,
          .first_member = FirstMember(config_)};
}

double NativeUpdate::LearningRate() {
  return config_.optimizers.empty() ? 0 : LearningRateOf(*config_.optimizers[0]).value_or(0);
}

void NativeUpdate::StepOptimizers() {
  for (const auto& optimizer : config_.optimizers) optimizer->step();
}

void NativeUpdate::AfterEvaluation(const std::string& record) {
  if (config_.after_evaluation) Run([&] { config_.after_evaluation(ParseRecordValues(record)); });
}

bool NativeUpdate::TakeStopRequest() { return std::exchange(stops_, false); }

void NativeUpdate::Run(const std::function<void()>& hook) {
  if (!hook) return;
  if (RunHook(hook)) stops_ = true;
  // A mode that the hook left behind would reach neither checkpoints nor workers that join.
  model_.ApplyMode();
}

TaskState NativeUpdate::Save() {
  return SaveFields(device_, [this](StateCodec& fields) { AddState(fields); });
}

void NativeUpdate::Load(TaskState state) {
  if (state.tree.empty()) return;
  std::vector<at::Tensor> model;
  for (const Workload::Entry& entry : model_.State()) model.push_back(entry.tensor);
  LoadFields(std::move(state), device_, model, [this](StateCodec& fields) { AddState(fields); });
}

void NativeUpdate::AddState(StateCodec& fields) {
  for (size_t i = 0; optimizer_fields_ && i < config_.optimizers.size(); ++i) {
    fields.Within(absl::StrCat("optimizers/", i),
                  [&] { optimizer_fields_->Add(fields, *config_.optimizers[i]); });
  }
  if (config_.checkpointed) fields.Within("checkpointed", [&] { config_.checkpointed(fields); });
}

}  // namespace gradsum
