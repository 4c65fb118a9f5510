#include "worker/classify/classify.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/tensor.h>
#include <absl/strings/str_cat.h>

#include "worker/classify/classify_data.h"
#include "worker/classify/models.h"
#include "worker/classify/rgb_image.h"
#include "worker/task/task.h"

namespace gradsum {
namespace {

constexpr char kLossName[] = "cross_entropy";
constexpr std::string_view kResNet = "resnet";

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
    args.Allow({"model", "data", "hidden", "classes", "image_size", "augment"});
    model_ = args.Choice("model", {"mlp", "cnn", "resnet18", "resnet34", "resnet50"});
    if (model_ != "mlp" && args.Has("hidden")) args.Refuse("hidden", "applies only to model mlp");
    hidden_ = HiddenWidths(args);

    data_ = OpenClassifyData(args);
    classes_ = args.Int("classes", data_.classes);
    if (classes_ < data_.classes) {
      args.Refuse("classes", absl::StrCat("is ", classes_, ", but the data has ", data_.classes));
    }
    if (const int64_t channels = data_.shape.channels;
        IsResNet() && channels != 1 && channels != kRgbChannels) {
      args.Refuse("model", absl::StrCat("needs images of 1 or 3 channels, not ", channels));
    }
    mean_ = at::tensor(at::ArrayRef(data_.mean), at::kFloat);
    deviation_ = at::tensor(at::ArrayRef(data_.deviation), at::kFloat);
  }

  std::shared_ptr<torch::nn::Module> Model() override {
    if (IsResNet()) return MakeResNet(std::stoi(model_.substr(kResNet.size())), classes_);
    if (model_ == "cnn") return MakeCnn(data_.shape, classes_);
    return MakeMlp(data_.shape, hidden_, classes_);
  }

  std::unique_ptr<Dataset> Data(Split split) override {
    const auto found = data_.splits.find(split);
    return found == data_.splits.end() ? nullptr : found->second();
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
  bool IsResNet() const { return model_.starts_with(kResNet); }

  // Done on the device, so that a batch travels as bytes. The result is channels-last in memory,
  // which suits convolution and pooling.
  at::Tensor Normalise(const at::Tensor& images) {
    mean_ = mean_.to(images.device());
    deviation_ = deviation_.to(images.device());
    at::Tensor values = images.to(at::kFloat).sub_(mean_).div_(deviation_);
    if (IsResNet() && data_.shape.channels == 1) values = values.repeat({1, 1, 1, kRgbChannels});
    return values.permute({0, 3, 1, 2});
  }

  std::string model_;
  std::vector<int64_t> hidden_;
  ClassifyData data_;
  int64_t classes_ = 0;
  // Both tensors move to the device with the first batch.
  at::Tensor mean_;
  at::Tensor deviation_;
};

}  // namespace

void AddClassify(TaskRegistry& tasks) { tasks.Add<Classify>("classify"); }

}  // namespace gradsum
