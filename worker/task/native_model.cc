#include "worker/task/native_model.h"

#include <utility>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>

#include "worker/task/embedding.h"

namespace gradsum {

namespace nn = torch::nn;

namespace {

bool HasSparseGradients(const nn::Module& module) {
  if (const auto* bag = module.as<nn::EmbeddingBag>()) return bag->options.sparse();
  const auto* embedding = module.as<nn::Embedding>();
  return embedding != nullptr && embedding->options.sparse();
}

}  // namespace

NativeModel::NativeModel(std::shared_ptr<nn::Module> model, c10::Device device)
    : model_(std::move(model)) {
  if (!model_) throw InputError("the task's Model() returned nothing");
  model_->to(device);
  const auto modules = model_->modules();
  for (const auto& module : modules) {
    Part part{.module = module,
              .trains = !model_->is_training() || module->is_training(),
              .is_dropout = module->name().find("Dropout") != std::string::npos};
    part.is_batch_norm = NoteIfBatchNorm<nn::BatchNorm1dImpl>(part) ||
                         NoteIfBatchNorm<nn::BatchNorm2dImpl>(part) ||
                         NoteIfBatchNorm<nn::BatchNorm3dImpl>(part);
    parts_.push_back(std::move(part));
  }
  ApplyMode();
}

template <typename BatchNorm>
bool NativeModel::NoteIfBatchNorm(const Part& part) {
  auto* layer = dynamic_cast<BatchNorm*>(part.module.get());
  if (layer == nullptr || !part.trains || !layer->options.track_running_stats()) return false;
  batch_norms_[layer->running_mean.unsafeGetTensorImpl()] = [layer] {
    const at::Tensor& batches = layer->num_batches_tracked.add_(1);
    const std::optional<double> momentum = layer->options.momentum();
    return momentum ? *momentum : 1 / batches.item<double>();
  };
  return true;
}

std::vector<Workload::Entry> NativeModel::State() const {
  std::map<const c10::TensorImpl*, Workload::Entry> kinds;
  for (const Part& part : parts_) {
    for (const at::Tensor& own : part.module->parameters(/*recurse=*/false)) {
      Workload::Entry& kind =
          kinds.try_emplace(own.unsafeGetTensorImpl(), Workload::Entry{.is_sparse = true})
              .first->second;
      kind.is_sparse = kind.is_sparse && HasSparseGradients(*part.module);
      if (const auto* embedding = part.module->as<Embedding>()) kind.remote = embedding->table();
    }
  }
  std::vector<Workload::Entry> state;
  for (const auto& item : model_->named_parameters()) {
    Workload::Entry& entry = state.emplace_back(kinds[item.value().unsafeGetTensorImpl()]);
    entry.name = item.key();
    entry.tensor = item.value();
    if (entry.remote) entry.remote->set_name(entry.name);
  }
  for (const auto& item : model_->named_buffers()) {
    state.push_back({item.key(), item.value(), true});
  }
  return state;
}

void NativeModel::SetMode(Workload::Mode mode) {
  if (std::exchange(mode_, mode) != mode) ApplyMode();
}

void NativeModel::SyncBatchNorm(bool enabled) {
  if (!batch_norms_.empty() && std::exchange(synced_, enabled) != enabled) ApplyMode();
}

void NativeModel::ApplyMode() {
  if (mode_ == Workload::Mode::kEval) return model_->eval();
  for (const Part& part : parts_) {
    const bool held = (part.is_dropout && mode_ == Workload::Mode::kTrainWithoutDropout) ||
                      (part.is_batch_norm && synced_);
    part.module->train(part.trains && !held);
  }
}

std::optional<double> NativeModel::ClaimBatchNorm(const at::Tensor& running_mean) const {
  const auto found = batch_norms_.find(running_mean.unsafeGetTensorImpl());
  if (!synced_ || found == batch_norms_.end()) return std::nullopt;
  return found->second();
}

}  // namespace gradsum
