#include "tests/end_to_end/tasks/tasks.h"

#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <torch/nn/module.h>

#include "tests/end_to_end/problems/datasets.h"
#include "tests/end_to_end/problems/gate.h"
#include "tests/end_to_end/problems/knobs.h"
#include "tests/end_to_end/problems/models.h"
#include "tests/end_to_end/tasks/faults.h"
#include "worker/task/task.h"

namespace gradsum::test {
namespace {

Knobs ReadKnobs(const TaskArgs& args) {
  Knobs knobs;
  for (const auto& [name, knob] : kKnobNames) {
    const char* variable = std::getenv((std::string(kKnobVariablePrefix) + name).c_str());
    knobs.*knob = variable != nullptr ? std::stoll(variable) : args.Int(name, knobs.*knob);
  }
  return knobs;
}

class TaggerTask : public Task {
 public:
  explicit TaggerTask(const TaskArgs& args) : knobs_(ReadKnobs(args)) {}

  std::shared_ptr<torch::nn::Module> Model() override { return TaggerModel(); }
  std::unique_ptr<Dataset> Data(Split split) override { return TaggerData(knobs_, split); }

  Output Step(torch::nn::Module& model, const Batch& batch) override {
    const TaggerOutputs out = RunTagger(model, batch.stacked);
    const at::Tensor labels = batch["labels"].flatten();
    const at::Tensor labelled = labels.ne(kIgnoredLabel).sum();
    const at::Tensor detected = out.size.gt(0);

    Terms losses = {
        {"tag", at::cross_entropy_loss(out.logits, labels, {}, at::Reduction::Mean, kIgnoredLabel)
                    .nan_to_num()},
        {"size", Mean{.total = ((out.size - batch["size"]).square() * detected).sum(),
                      .count = detected.sum(),
                      .weight = 0.5,
                      .eps = 0.25}},
        {"heat", Mean{.total = (out.heat - batch["positive"]).square().sum(),
                      .count = batch["positive"].sum(),
                      .floor = 5}},
        {"activity", Sum{.total = out.state.square().sum(), .weight = 0.01}},
    };
    if (out.rare.defined()) {
      losses.emplace(
          "rare",
          Mean{.total = (out.rare - 2).square().sum(), .count = out.rare.numel(), .min_count = 2});
    }
    return {.losses = losses,
            .metrics = {{"accuracy", Mean{out.logits.argmax(1).eq(labels).sum(), labelled}},
                        {"detected", Sum{detected.sum()}},
                        {"on_gpu", Mean{out.state.is_cpu() ? 0 : 1, 1}}}};
  }

 private:
  Knobs knobs_;
};

class RegressionTask : public Task {
 public:
  explicit RegressionTask(const TaskArgs& args)
      : knobs_(ReadKnobs(args)), gate_(args.Path("gate")) {}

  std::shared_ptr<torch::nn::Module> Model() override {
    std::shared_ptr<torch::nn::Module> model = RegressionModel(knobs_);
    model->named_parameters()["input.weight"].register_hook([this](const at::Tensor& gradient) {
      Ballast(gradient.new_empty({samples_}), knobs_.backward_ballast_mib);
    });
    return model;
  }
  std::unique_ptr<Dataset> Data(Split split) override { return RegressionData(knobs_, split); }

  Output Step(torch::nn::Module& model, const Batch& batch) override {
    const at::Tensor& indices = batch["index"];
    const auto holds = [&](int64_t index) { return indices.eq(index).any().item<bool>(); };
    if (knobs_.gate_from != kNever && indices.max().item<int64_t>() >= knobs_.gate_from) {
      gate_.Pass(std::chrono::milliseconds(knobs_.gate_ms));
    }
    if (knobs_.gate_after != kNever &&
        model.named_buffers()["forward_count"].item<int64_t>() >= knobs_.gate_after) {
      gate_.Pass(std::chrono::milliseconds(knobs_.gate_ms));
    }
    samples_ = indices.numel();
    std::this_thread::sleep_for(std::chrono::milliseconds(knobs_.sample_ms * samples_));
    const at::Tensor ballast = Ballast(indices, knobs_.ballast_mib);
    // LibTorch's own exceptions carry a stack trace, which users should be spared.
    TORCH_CHECK(!holds(knobs_.throw_in_step), "planted fault");

    const at::Tensor errors = (RunRegression(model, batch.stacked) - batch["target"]).square();
    if (holds(knobs_.throw_in_backward)) {
      errors.register_hook([](const at::Tensor&) { TORCH_CHECK(false, "planted fault"); });
    }
    const int64_t samples = samples_;
    Output output = {.losses = {{"squared_error",
                                 Mean{(errors * batch["weight"]).sum(), batch["weight"].sum()}}},
                     .metrics = {{"accuracy", Mean{indices.remainder(3).ne(1).sum(), samples}},
                                 {"seen", Sum{samples}}}};
    if (knobs_.sample_ms > 0) {
      output.metrics.emplace("slow", Sum{knobs_.sample_ms > 1 ? samples : 0});
    }
    for (int64_t i = 0; knobs_.augment != 0 && i < samples; ++i) {
      const std::string index = std::to_string(indices[i].item<int64_t>());
      output.metrics.emplace("seen_" + index, Sum{indices.eq(indices[i]).sum()});
      output.metrics.emplace("noise_" + index, Sum{batch["noise"][i]});
    }
    return output;
  }

  std::optional<std::map<std::string, double>> Counts(const Batch& batch) const override {
    if (knobs_.counts == 0) return std::nullopt;
    const at::Tensor count = batch["weight"].sum() + knobs_.counts_error;
    return std::map<std::string, double>{{"squared_error", count.item<double>()}};
  }

  double LrFactor(int64_t step) const override {
    return knobs_.halve_lr_after != kNever && step >= knobs_.halve_lr_after ? 0.5 : 1;
  }

 private:
  Knobs knobs_;
  Gate gate_;
  int64_t samples_ = 0;
};

}  // namespace

void AddTestTasks(TaskRegistry& tasks) {
  tasks.Add<TaggerTask>("tagger");
  tasks.Add<RegressionTask>("regression");
}

}  // namespace gradsum::test
