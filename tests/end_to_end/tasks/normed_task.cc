#include <algorithm>
#include <csignal>
#include <cstdlib>

#include <torch/nn/module.h>

#include "tests/end_to_end/problems/normed.h"
#include "tests/end_to_end/tasks/faults.h"
#include "tests/end_to_end/tasks/tasks.h"
#include "worker/task/task.h"

namespace gradsum::test {
namespace {

class NormedData final : public Dataset {
  int64_t Size() const override { return kNormedSamples; }
  Sample Get(int64_t index, uint64_t /*seed*/) const override {
    return {{"x", NormedInput(index)}};
  }
};

class NormedTask final : public Task {
 public:
  explicit NormedTask(const TaskArgs& args) : ballast_mib_(args.Int("ballast_mib", 0)) {}

  std::shared_ptr<torch::nn::Module> Model() override { return NormedModel(); }
  std::unique_ptr<Dataset> Data(Split /*split*/) override { return std::make_unique<NormedData>(); }

  Output Step(torch::nn::Module& model, const Batch& batch) override {
    const at::Tensor ballast = Ballast(batch["x"], ballast_mib_);
    const at::Tensor errors = NormedErrors(model, batch["x"], [&] {
      const auto in_second_step = [](const at::Tensor& buffer) {
        return buffer.scalar_type() == at::kLong && buffer.item<int64_t>() == 2;
      };
      if (std::getenv(kDieBetweenLayers) != nullptr &&
          std::ranges::any_of(model.buffers(), in_second_step)) {
        raise(SIGKILL);
      }
    });
    Output output{.losses = {{"error", Mean::Of(errors)}}};
    for (const at::Tensor& error : errors.unbind()) {
      output.predictions.push_back({{"error", error}});
    }
    return output;
  }

  // Depends on the predictions' order, and on seeing each once.
  std::map<std::string, double> Evaluate(const std::vector<Sample>& predictions) override {
    double ramp = 0;
    for (size_t i = 0; i < predictions.size(); ++i) {
      ramp += static_cast<double>(i + 1) * predictions[i].at("error").item<double>();
    }
    return {{"ramp", ramp}};
  }

 private:
  int64_t ballast_mib_;
};

}  // namespace

void AddNormedTask(TaskRegistry& tasks) { tasks.Add<NormedTask>("normed"); }

}  // namespace gradsum::test
