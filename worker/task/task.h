#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/input_error.h"
#include "common/config/task_args.h"
#include "worker/task/data.h"
#include "worker/task/output.h"
#include "worker/task/update_config.h"

namespace torch::nn {
class Module;
}

namespace gradsum {

// A model, its data and its losses, written as for one device. Each device has its own process and
// its own Task. Methods report errors by throwing; see InputError. See docs/cpp-tasks.md.
class Task {
 public:
  virtual ~Task() = default;

  // Called once, right after LibTorch is seeded with the job's seed. Build it on the CPU.
  virtual std::shared_ptr<torch::nn::Module> Model() = 0;

  // Called once per split. Null for kEval turns evaluation off.
  virtual std::unique_ptr<Dataset> Data(Split split) = 0;

  // Runs on a loader thread, with at least one sample.
  virtual Batch Collate(const std::vector<Sample>& samples) const {
    return StackSamples(samples, Ragged());
  }

  // The fields that the default Collate keeps as one entry per sample.
  virtual std::vector<std::string> Ragged() const { return {}; }

  // The forward pass over some of a batch's samples, in training and in evaluation.
  virtual Output Step(torch::nn::Module& model, const Batch& batch) = 0;

  // Needed if Step gathers values: losses and metrics over the whole batch's values, written as for
  // one device. Its losses add to Step's.
  virtual Output BatchLoss(torch::nn::Module& /*model*/, const Gather& /*gathered*/) {
    throw InputError("the task's Step gathers values, but the task has no BatchLoss to take them");
  }

  // Optional: the loss as it was written for one device. The check compares it with Step's.
  virtual at::Tensor ReferenceLoss(torch::nn::Module& /*model*/, const Batch& /*batch*/) {
    return {};
  }

  // Optional: the count of each Mean loss, where the labels decide it. Devices then exchange
  // counts during forward instead of after it. `batch` is still on the CPU.
  virtual std::optional<std::map<std::string, double>> Counts(const Batch& /*batch*/) const {
    return std::nullopt;
  }

  // Optional: metrics, such as mAP, that need every evaluation sample's prediction. It runs on one
  // device, with each prediction once, on the CPU and in the dataset's order.
  virtual std::map<std::string, double> Evaluate(const std::vector<Sample>& /*predictions*/) {
    return {};
  }

  // Optional: a further factor on the learning rate, after `step` earlier steps. Must be pure.
  virtual double LrFactor(int64_t /*step*/) const { return 1; }

  // Optional: the task's own optimizers, hooks and checkpointed state. Called once, with the model
  // on its device and the starting weights in it. The hooks may keep the reference.
  virtual UpdateConfig ConfigureUpdate(torch::nn::Module& /*model*/) { return {}; }
};

}  // namespace gradsum
