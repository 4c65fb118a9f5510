#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/nn/modules/embedding.h>

#include "tests/end_to_end/problems/ratings.h"
#include "tests/end_to_end/tasks/tasks.h"
#include "worker/task/embedding.h"
#include "worker/task/task.h"

namespace gradsum::test {
namespace {

namespace nn = torch::nn;

struct RatingsModel : nn::Module {
  Embedding users = register_module("users", Embedding(ratings::kUsers, 1, std::nullopt, 0));
  nn::Embedding items =
      register_module("items", nn::Embedding(nn::EmbeddingOptions(ratings::kItems, 1)
                                                 .sparse(true)
                                                 ._weight(at::zeros({ratings::kItems, 1}))));
  at::Tensor bias = register_parameter("bias", at::zeros({1}));
};

class RatingsData final : public Dataset {
  int64_t Size() const override { return ratings::kSamples; }
  Sample Get(int64_t index, uint64_t /*seed*/) const override {
    return {{"user", at::scalar_tensor(ratings::User(index), at::kLong)},
            {"item", at::scalar_tensor(ratings::Item(index), at::kLong)},
            {"rating", at::scalar_tensor(ratings::Rating(index))}};
  }
};

class RatingsTask final : public Task {
 public:
  explicit RatingsTask(const TaskArgs& args) { args.Path("gate"); }

  std::shared_ptr<nn::Module> Model() override { return std::make_shared<RatingsModel>(); }
  std::unique_ptr<Dataset> Data(Split split) override {
    return split == Split::kTrain ? std::make_unique<RatingsData>() : nullptr;
  }

  Output Step(nn::Module& module, const Batch& batch) override {
    auto& model = dynamic_cast<RatingsModel&>(module);
    const at::Tensor guess = model.users(batch["user"]).add(model.items(batch["item"]));
    return {.losses = {{"error",
                        Mean::Of(guess.flatten().add(model.bias).sub(batch["rating"]).square())}}};
  }
};

}  // namespace

void AddRatingsTask(TaskRegistry& tasks) { tasks.Add<RatingsTask>("ratings"); }

}  // namespace gradsum::test
