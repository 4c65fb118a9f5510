#include "worker/tasks/classify/classify.h"

#include <algorithm>
#include <optional>
#include <vector>

#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>

#include "worker/task/task.h"
#include "worker/tasks/classify/idx_folder.h"
#include "worker/tasks/classify/memory_dataset.h"
#include "worker/tasks/classify/models.h"

namespace gradsum {
namespace {

constexpr char kLossName[] = "cross_entropy";

std::vector<int64_t> HiddenWidths(const TaskArgs& args) {
  std::vector<int64_t> widths = args.Ints("hidden", std::vector<int64_t>{256, 128, 100});
  if (std::ranges::any_of(widths, [](int64_t width) { return width < 1; })) {
    args.Refuse("hidden", "must hold widths of at least 1");
  }
  return widths;
}

class Classify : public Task {
 public:
  explicit Classify(const TaskArgs& args) {
    args.Allow({"model", "data", "hidden"});
    model_ = args.Choice("model", {"mlp", "cnn"});
    if (model_ != "mlp" && args.Has("hidden")) args.Refuse("hidden", "applies only to model mlp");
    hidden_ = HiddenWidths(args);

    IdxFolder data = ReadIdxFolder(args.Path("data"));
    shape_ = data.train.shape;
    classes_ = ClassCount(data.train);
    pixels_ = MeasurePixels(data.train);
    datasets_.emplace(Split::kTrain, std::move(data.train));
    if (data.eval) datasets_.emplace(Split::kEval, *std::move(data.eval));
  }

  std::shared_ptr<torch::nn::Module> Model() override {
    return model_ == "mlp" ? MakeMlp(shape_, hidden_, classes_) : MakeCnn(shape_, classes_);
  }

  std::unique_ptr<Dataset> Data(Split split) override {
    const auto found = datasets_.find(split);
    return found == datasets_.end() ? nullptr : std::make_unique<MemoryDataset>(found->second);
  }

  Output Step(torch::nn::Module& model, const Batch& batch) override {
    const at::Tensor logits = Logits(model, Normalise(batch["image"]));
    const at::Tensor labels = batch["label"].to(at::kLong);
    const at::Tensor loss = at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum);
    const at::Tensor correct = logits.argmax(1).eq(labels).sum();
    return {.losses = {{kLossName, Mean{loss, labels.size(0)}}},
            .metrics = {{"accuracy", Mean{correct, labels.size(0)}}}};
  }

  std::optional<std::map<std::string, double>> Counts(const Batch& batch) const override {
    return std::map<std::string, double>{{kLossName, batch["label"].size(0)}};
  }

 private:
  // Done on the device, so that a batch travels as bytes. The result is channels-last in memory,
  // which suits convolution and pooling.
  at::Tensor Normalise(const at::Tensor& images) const {
    return images.to(at::kFloat).sub_(pixels_.mean).div_(pixels_.deviation).permute({0, 3, 1, 2});
  }

  std::string model_;
  std::vector<int64_t> hidden_;
  ImageShape shape_;
  int64_t classes_ = 0;
  PixelStatistics pixels_;
  std::map<Split, MemoryDataset> datasets_;
};

}  // namespace

void AddClassify(TaskRegistry& tasks) { tasks.Add<Classify>("classify"); }

}  // namespace gradsum
