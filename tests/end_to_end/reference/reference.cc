#include "tests/end_to_end/reference/reference.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <set>
#include <vector>

#include <ATen/Parallel.h>
#include <torch/nn/module.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "tests/end_to_end/problems/datasets.h"
#include "tests/end_to_end/reference/losses.h"
#include "tests/end_to_end/reference/schedule.h"

namespace gradsum::test {
namespace {

namespace optim = torch::optim;

Settings SettingsOf(const Job& job, const std::string& parameter) {
  for (Settings group : job.groups) {
    if (fnmatch(group.at("match").c_str(), parameter.c_str(), 0) != 0) continue;
    group.insert(job.optimizer.begin(), job.optimizer.end());
    return group;
  }
  return job.optimizer;
}

std::unique_ptr<optim::Optimizer> MakeOptimizer(const at::Tensor& parameter,
                                                const Settings& settings) {
  const std::vector<at::Tensor> parameters = {parameter};
  const std::string& name = settings.at("name");
  const auto flag = [&](const char* key) {
    return settings.contains(key) && settings.at(key) == "true";
  };
  const double lr = std::stod(settings.at("lr"));
  const double decay = NumberIn(settings, "weight_decay", name == "adamw" ? 0.01 : 0);
  const double momentum = NumberIn(settings, "momentum", 0);
  if (name == "sgd") {
    return std::make_unique<optim::SGD>(
        parameters,
        optim::SGDOptions(lr).weight_decay(decay).momentum(momentum).nesterov(flag("nesterov")));
  }
  const double eps = std::stod(settings.at("eps"));
  if (name == "adam") {
    return std::make_unique<optim::Adam>(
        parameters, optim::AdamOptions(lr).weight_decay(decay).eps(eps).amsgrad(flag("amsgrad")));
  }
  if (name == "adamw") {
    return std::make_unique<optim::AdamW>(parameters,
                                          optim::AdamWOptions(lr).weight_decay(decay).eps(eps));
  }
  if (name == "rmsprop") {
    return std::make_unique<optim::RMSprop>(
        parameters, optim::RMSpropOptions(lr).weight_decay(decay).eps(eps).momentum(momentum));
  }
  TORCH_CHECK(name == "adagrad", "unknown optimizer ", name);
  const double lr_decay = NumberIn(settings, "lr_decay", 0);
  return std::make_unique<optim::Adagrad>(
      parameters, optim::AdagradOptions(lr).weight_decay(decay).eps(eps).lr_decay(lr_decay));
}

Fields Load(const Dataset& data, int64_t begin, int64_t end) {
  std::map<std::string, std::vector<at::Tensor>> columns;
  for (int64_t index = begin; index < end; ++index) {
    for (const auto& [field, value] : data.Get(index, /*seed=*/0)) columns[field].push_back(value);
  }
  Fields batch;
  for (const auto& [field, values] : columns) batch[field] = at::stack(values);
  return batch;
}

class Trainer {
 public:
  explicit Trainer(const Job& job) : job_(job) {
    Knobs knobs = job.args;
    knobs.reentrant_after = kNever;
    torch::manual_seed(job.seed);
    model_ = job.task == "tagger" ? TaggerModel() : RegressionModel(knobs);
    std::set<const void*> seen;
    for (const auto& parameter : model_->named_parameters()) {
      if (!seen.insert(parameter.value().unsafeGetTensorImpl()).second) continue;
      const Settings settings = SettingsOf(job, parameter.key());
      parameters_.push_back(parameter.value());
      groups_.push_back({MakeOptimizer(parameter.value(), settings), NumberIn(settings, "lr", 0)});
    }
  }

  Record Train(const Fields& batch, double lr_factor) {
    model_->train();
    model_->zero_grad();
    std::vector<at::Tensor> buffers_before;
    for (const at::Tensor& buffer : model_->buffers()) buffers_before.push_back(buffer.clone());

    Record record = {.split = "train"};
    Loss(batch, record).backward();
    record.values["lr"] = NumberIn(job_.optimizer, "lr", 0) * lr_factor;
    record.values["grad_norm"] = GradientNorm();
    if (!std::isfinite(record["loss"] + record["grad_norm"])) {
      record.values["skipped"] = 1;
      const std::vector<at::Tensor> buffers = model_->buffers();
      for (size_t i = 0; i < buffers.size(); ++i) buffers[i].copy_(buffers_before[i]);
      return record;
    }
    if (job_.clip_grad_norm > 0) {
      torch::nn::utils::clip_grad_norm_(parameters_, job_.clip_grad_norm);
    }
    for (const Group& group : groups_) {
      group.optimizer->param_groups()[0].options().set_lr(group.lr * lr_factor);
      group.optimizer->step();
    }
    return record;
  }

  Record Evaluate(const Dataset& data) {
    const torch::NoGradGuard no_grad;
    model_->eval();
    Record record = {.split = "eval"};
    Loss(Load(data, 0, data.Size()), record);
    return record;
  }

  std::map<std::string, Array> StateDict() const {
    std::map<std::string, Array> state;
    for (const auto& tensors : {model_->named_parameters(), model_->named_buffers()}) {
      for (const auto& tensor : tensors) {
        const at::Tensor values = tensor.value().detach().to(at::kDouble).contiguous();
        const double* begin = values.const_data_ptr<double>();
        state[tensor.key()] = {.dtype = tensor.value().is_floating_point() ? "F32" : "I64",
                               .shape = values.sizes().vec(),
                               .values = {begin, begin + values.numel()}};
      }
    }
    return state;
  }

 private:
  // Every parameter is a group of its own.
  struct Group {
    std::unique_ptr<optim::Optimizer> optimizer;
    double lr;
  };

  at::Tensor Loss(const Fields& batch, Record& record) {
    const Forward forward = (job_.task == "tagger" ? TaggerLoss : RegressionLoss)(*model_, batch);
    record.values = forward.values;
    record.values["loss"] = forward.loss.item<double>();
    record.values["samples"] = static_cast<double>(batch.begin()->second.size(0));
    record.values["skipped"] = 0;
    return forward.loss;
  }

  // In double precision: a float norm of millions of elements is off by more than tests allow.
  double GradientNorm() const {
    double squares = 0;
    for (const at::Tensor& parameter : parameters_) {
      if (!parameter.grad().defined()) continue;
      squares += parameter.grad().to(at::kDouble).square().sum().item<double>();
    }
    return std::sqrt(squares);
  }

  Job job_;
  std::shared_ptr<torch::nn::Module> model_;
  std::vector<at::Tensor> parameters_;
  std::vector<Group> groups_;
};

}  // namespace

Results TrainOnOneDevice(const Job& job) {
  TORCH_CHECK(!job.shuffle && job.args.augment == 0, "the reference draws no random numbers");
  at::set_num_threads(1);
  const auto data = job.task == "tagger" ? TaggerData : RegressionData;
  const std::unique_ptr<Dataset> train = data(job.args, Split::kTrain);
  const std::unique_ptr<Dataset> eval = data(job.args, Split::kEval);
  const int64_t batches =
      (train->Size() + (job.drop_last ? 0 : job.batch_size - 1)) / job.batch_size;
  const int64_t steps = job.steps > 0 ? job.steps : job.epochs * batches;

  Trainer trainer(job);
  Results results;
  for (int64_t step = 1; step <= steps; ++step) {
    const int64_t epoch = (step - 1) / batches + 1;
    const auto log = [&](Record record) {
      record.values["step"] = static_cast<double>(step);
      record.values["epoch"] = static_cast<double>(epoch);
      results.records.push_back(std::move(record));
    };
    const int64_t begin = (step - 1) % batches * job.batch_size;
    const Fields batch = Load(*train, begin, std::min(begin + job.batch_size, train->Size()));
    log(trainer.Train(batch, ReferenceLrFactor(job, step - 1, steps)));
    if (eval && (step % batches == 0 || step == steps)) log(trainer.Evaluate(*eval));
  }
  results.weights = trainer.StateDict();
  return results;
}

}  // namespace gradsum::test
