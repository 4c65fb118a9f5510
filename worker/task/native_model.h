#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "worker/task/task.h"
#include "worker/task/workload.h"

namespace gradsum {

// A C++ task's model on its device. The methods are as in Workload.
class NativeModel {
 public:
  NativeModel(std::shared_ptr<torch::nn::Module> model, c10::Device device);

  torch::nn::Module& module() { return *model_; }
  std::vector<Workload::Entry> State() const;
  void SetMode(Workload::Mode mode);
  // Puts the modules back in the mode that was set.
  void ApplyMode();

  // LibTorch's modules refuse one value per channel in training, in inline code that runs before
  // any operator does. So while BatchNorm is synced, the modules are held in eval mode.
  void SyncBatchNorm(bool enabled);
  std::optional<double> ClaimBatchNorm(const at::Tensor& running_mean) const;

 private:
  struct Part {
    std::shared_ptr<torch::nn::Module> module;
    bool trains = false;
    bool is_dropout = false;
    bool is_batch_norm = false;
  };

  template <typename BatchNorm>
  bool NoteIfBatchNorm(const Part& part);

  const std::shared_ptr<torch::nn::Module> model_;
  // Parents before children.
  std::vector<Part> parts_;
  // By running mean: counts a batch and gives the momentum.
  std::map<const c10::TensorImpl*, std::function<double()>> batch_norms_;
  Workload::Mode mode_ = Workload::Mode::kEval;
  bool synced_ = false;
};

}  // namespace gradsum
