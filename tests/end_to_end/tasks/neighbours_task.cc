#include <memory>

#include "tests/end_to_end/problems/neighbours.h"
#include "tests/end_to_end/tasks/tasks.h"
#include "worker/task/task.h"

namespace gradsum::test {
namespace {

class Inputs final : public Dataset {
  int64_t Size() const override { return neighbours::kSamples; }
  Sample Get(int64_t index, uint64_t /*seed*/) const override {
    return {{"x", neighbours::Input(index)}};
  }
};

class NeighboursTask final : public Task {
  std::shared_ptr<torch::nn::Module> Model() override { return model_; }
  std::unique_ptr<Dataset> Data(Split split) override {
    return split == Split::kTrain ? std::make_unique<Inputs>() : nullptr;
  }

  Output Step(torch::nn::Module& /*model*/, const Batch& batch) override {
    const at::Tensor embeddings = model_->Embed(batch["x"]);
    return {
        .gather = {.stacked = {{"embeddings", embeddings}},
                   .ragged = {{"prefixes", neighbours::Model::Prefixes(batch["x"], embeddings)}}}};
  }

  Output BatchLoss(torch::nn::Module& /*model*/, const Gather& gathered) override {
    return {.losses = {
                {"pairs", model_->Loss(gathered["embeddings"], gathered.ragged.at("prefixes"))}}};
  }

  const std::shared_ptr<neighbours::Model> model_ = std::make_shared<neighbours::Model>();
};

}  // namespace

void AddNeighboursTask(TaskRegistry& tasks) {
  tasks.Add("neighbours", [](const TaskArgs&) { return std::make_unique<NeighboursTask>(); });
}

}  // namespace gradsum::test
