// A worker with a task of its own: which arm of a spiral does a point lie on?

#include <gradsum/gradsum.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <numbers>
#include <random>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

namespace {

namespace nn = torch::nn;

class Points : public gradsum::Dataset {
 public:
  Points(int64_t size, int64_t arms) : size_(size), arms_(arms) {}

  int64_t Size() const override { return size_; }

  gradsum::Sample Get(int64_t index, uint64_t seed) const override {
    // Drawn from `seed`, the noise is the same on whichever device gets the sample.
    std::mt19937_64 random(seed);
    const double noise = std::normal_distribution(0.0, 0.02)(random);
    const int64_t arm = index % arms_;
    const double radius = static_cast<double>(index + 1) / static_cast<double>(size_);
    const double turns = radius + noise + static_cast<double>(arm) / static_cast<double>(arms_);
    const double angle = 2 * std::numbers::pi * turns;
    return {{"point", torch::tensor({radius * std::cos(angle), radius * std::sin(angle)})},
            {"arm", torch::tensor(arm)}};
  }

 private:
  int64_t size_;
  int64_t arms_;
};

class Spirals : public gradsum::Task {
 public:
  explicit Spirals(const gradsum::TaskArgs& args) {
    args.Allow({"arms", "width"});
    arms_ = args.Int("arms", 3);
    width_ = args.Int("width", 64);
  }

  // BatchNorm sees the whole batch's statistics, however the batch is split.
  std::shared_ptr<nn::Module> Model() override {
    return nn::Sequential(nn::Linear(2, width_), nn::ReLU(),
                          nn::Linear(nn::LinearOptions(width_, width_).bias(false)),
                          nn::BatchNorm1d(width_), nn::ReLU(), nn::Linear(width_, arms_))
        .ptr();
  }

  std::unique_ptr<gradsum::Dataset> Data(gradsum::Split split) override {
    return std::make_unique<Points>(split == gradsum::Split::kTrain ? 2048 : 500, arms_);
  }

  gradsum::Output Step(nn::Module& model, const gradsum::Batch& batch) override {
    const at::Tensor logits = model.as<nn::Sequential>()->forward(batch["point"]);
    const at::Tensor losses = at::cross_entropy_loss(logits, batch["arm"], {}, at::Reduction::None);
    return {.losses = {{"arm", gradsum::Mean::Of(losses)}},
            .metrics = {{"accuracy", gradsum::Mean::Of(logits.argmax(1).eq(batch["arm"]))}}};
  }

 private:
  int64_t arms_;
  int64_t width_;
};

}  // namespace

int main(int argc, char** argv) {
  gradsum::TaskRegistry tasks;
  tasks.Add<Spirals>("spirals");
  return gradsum::WorkerMain(argc, argv, tasks);
}
